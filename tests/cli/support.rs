//! A scratch folder to run in, and models to put there.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

#[derive(Clone, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} {:?} {:08x}", self.dtype, self.shape, crc32fast::hash(&self.data))
    }
}

pub type Model = BTreeMap<String, Tensor>;

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f32]) -> Tensor {
        let bytes = |value: &f32| match dtype {
            Dtype::BF16 => bf16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::F32 => value.to_le_bytes().to_vec(),
            Dtype::F8_E4M3 => vec![float8::F8E4M3::from_f32(*value).to_bits()],
            _ => (*value as i64).to_le_bytes()[..dtype.bitsize() / 8].to_vec(),
        };
        Tensor { dtype, shape: shape.into(), data: values.iter().flat_map(bytes).collect() }
    }

    /// Bell-shaped values that depend on `seed`, so that no two tensors are alike.
    pub fn random(seed: &str, dtype: Dtype, shape: &[usize]) -> Tensor {
        let mut random = fastrand::Rng::with_seed(crc32fast::hash(seed.as_bytes()).into());
        let values: Vec<f32> =
            (0..shape.iter().product::<usize>()).map(|_| (random.f32() + random.f32() - 1.0) * 0.1).collect();
        Tensor::new(dtype, shape, &values)
    }

    /// Random bytes, for what is only moved about.
    pub fn noise(seed: &str, dtype: Dtype, shape: &[usize]) -> Tensor {
        let mut data = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        fastrand::Rng::with_seed(crc32fast::hash(seed.as_bytes()).into()).fill(&mut data);
        Tensor { dtype, shape: shape.into(), data }
    }

    pub fn values(&self) -> Vec<f32> {
        let value = |raw: &[u8]| match self.dtype {
            Dtype::BF16 => bf16::from_le_bytes([raw[0], raw[1]]).to_f32(),
            Dtype::F16 => f16::from_le_bytes([raw[0], raw[1]]).to_f32(),
            Dtype::F32 => f32::from_le_bytes(raw.try_into().unwrap()),
            Dtype::F8_E4M3 => float8::F8E4M3::from_bits(raw[0]).to_f32(),
            other => panic!("{other} is not a float"),
        };
        self.data.chunks(self.dtype.bitsize() / 8).map(value).collect()
    }

    pub fn with_value(&self, at: usize, value: f32) -> Tensor {
        let mut values = self.values();
        values[at] = value;
        Tensor::new(self.dtype, &self.shape, &values)
    }
}

/// Random BF16 tensors of one shape.
pub fn model_of(names: impl IntoIterator<Item = impl AsRef<str>>, shape: &[usize]) -> Model {
    names
        .into_iter()
        .map(|name| (name.as_ref().to_owned(), Tensor::random(name.as_ref(), Dtype::BF16, shape)))
        .collect()
}

pub const ATTENTION: [&str; 4] =
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"];
pub const MLP: [&str; 3] = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];

/// A two-layer Llama with an untied head.
pub fn llama() -> Model {
    let mut model = model_of(["model.embed_tokens.weight", "lm_head.weight"], &[100, 64]);
    model.extend(model_of(["model.norm.weight"], &[64]));
    for layer in 0..2 {
        let shapes = [[64, 64], [32, 64], [32, 64], [64, 64], [160, 64], [160, 64], [64, 160]];
        for (module, shape) in ATTENTION.iter().chain(&MLP).zip(shapes) {
            model.extend(model_of([format!("model.layers.{layer}.{module}.weight")], &shape));
        }
        model.extend(model_of([format!("model.layers.{layer}.input_layernorm.weight")], &[64]));
    }
    model
}

/// Says that the running test is skipped, since it `needs` something that this machine lacks.
pub fn say_skipped(needs: &str) {
    let thread = std::thread::current();
    let line = format!("SKIPPED {}: it needs {needs}\n", thread.name().unwrap_or("a test"));
    // The harness hides what a passing test prints with `eprintln!`, but not what it writes to the stream.
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox(tempfile::tempdir().unwrap())
    }

    /// With `model` in the folder `src`, beside a config and a tokenizer.
    pub fn with(model: &Model) -> Sandbox {
        let sandbox = Sandbox::new();
        sandbox.save("src/model.safetensors", model);
        sandbox.write("src/config.json", r#"{"model_type": "llama", "tie_word_embeddings": false}"#);
        sandbox.write("src/tokenizer.json", "tokens");
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_json(&self, name: &str, value: Value) {
        self.write(name, value.to_string());
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        self.write_json(name, value);
    }

    /// Saves the recipe in the manifest of `output` as a file.
    pub fn extract_recipe(&self, output: &str, name: &str) {
        self.write_json(name, self.json(&format!("{output}/ckptforge.json"))["recipe"].take());
    }

    pub fn save(&self, name: &str, model: &Model) {
        let views = model.iter().map(|(name, tensor)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.data).unwrap())
        });
        self.write(
            name,
            safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap(),
        );
    }

    /// Saves tensors of zeros that take no room, where the file system has sparse files.
    #[cfg(unix)]
    pub fn save_sparse(&self, name: &str, tensors: &[(String, Dtype, Vec<usize>)]) {
        let mut header = serde_json::Map::new();
        let mut end = 0;
        for (name, dtype, shape) in tensors {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            header
                .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
        }
        let header = Value::from(header).to_string();
        self.write(name, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
        self.resize(name, 8 + header.len() + end);
    }

    #[cfg(unix)]
    pub fn resize(&self, name: &str, size: usize) {
        fs::File::options().write(true).open(self.path(name)).unwrap().set_len(size as u64).unwrap();
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<String> = fs::read_dir(self.path(folder))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Every file beneath a folder, with a checksum of its bytes.
    pub fn contents(&self, folder: &str) -> Vec<(u32, String)> {
        let files = |name: String| match format!("{folder}/{name}") {
            path if self.path(&path).is_dir() => {
                self.contents(&path).into_iter().map(|(sum, file)| (sum, format!("{name}/{file}"))).collect()
            }
            path => vec![(crc32fast::hash(&self.read(&path)), name)],
        };
        self.list(folder).into_iter().flat_map(files).collect()
    }

    /// The tensors of a file, or of all the files in a folder.
    pub fn load(&self, name: &str) -> Model {
        if self.path(name).is_dir() {
            let files = self.list(name).into_iter().filter(|file| file.ends_with(".safetensors"));
            return files.flat_map(|file| self.load(&format!("{name}/{file}"))).collect();
        }
        let tensor = |(name, view): (String, TensorView)| {
            (name, Tensor { dtype: view.dtype(), shape: view.shape().into(), data: view.data().into() })
        };
        SafeTensors::deserialize(&self.read(name)).unwrap().tensors().into_iter().map(tensor).collect()
    }

    pub fn metadata(&self, file: &str) -> Value {
        json!(SafeTensors::read_metadata(&self.read(file)).unwrap().1.metadata())
    }

    /// The binary, with arguments that are split at spaces.
    pub fn command(&self, line: &str) -> std::process::Command {
        self.program(env!("CARGO_BIN_EXE_ckptforge"), line)
    }

    /// As [`Sandbox::command`], for a program that runs the binary.
    pub fn program(&self, program: &str, line: &str) -> std::process::Command {
        let mut command = std::process::Command::new(program);
        command.args(line.split(' ')).current_dir(self.0.path());
        // No test may see the user's token or cache, reach the real Hub, or write to CI's own summary.
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["HF_", "HUGGING", "TRANSFORMERS_", "AWS_", "GOOGLE_"]
                .iter()
                .any(|start| upper.starts_with(start))
                || upper.ends_with("_PROXY")
                || upper == "GITHUB_STEP_SUMMARY"
            {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1");
        // Without credentials, the client of an object store would ask a metadata address for some.
        for cloud in ["AWS", "GOOGLE"] {
            command.env(format!("{cloud}_SKIP_SIGNATURE"), "true");
            command.env(format!("{cloud}_PROXY_URL"), "http://127.0.0.1:1");
        }
        command
    }

    /// Runs a command that must end with `status`, and returns its JSON.
    pub fn run(&self, line: &str, status: i32) -> Value {
        report_of(self.command(line), status)
    }

    /// Runs a command that must succeed, and returns its JSON.
    pub fn ok(&self, line: &str) -> Value {
        self.run(line, 0)
    }

    /// Runs a command that must succeed, and returns its summary.
    pub fn text(&self, line: &str) -> String {
        let asserted = assert_cmd::Command::from_std(self.command(line)).assert().success();
        String::from_utf8(asserted.get_output().stdout.clone()).unwrap()
    }

    /// Runs a command that must fail with `status`, say each of `words`, and leave nothing behind.
    #[track_caller]
    pub fn fails(&self, status: i32, line: &str, words: &[&str]) {
        let before = self.list("");
        assert_says(&self.run(line, status)["errors"], words);
        assert_eq!(self.list(""), before);
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, words: &[&str]) {
        self.fails(2, line, words);
    }
}

#[track_caller]
pub fn report_of(command: std::process::Command, status: i32) -> Value {
    let asserted = assert_cmd::Command::from_std(command).arg("--json").assert().code(status);
    let report: Value = serde_json::from_slice(&asserted.get_output().stdout).unwrap();
    assert_eq!((&report["schema"], &report["ok"]), (&json!(1), &json!(status == 0)));
    assert_eq!(report["errors"].as_array().unwrap().is_empty(), status == 0);
    report
}

#[track_caller]
pub fn assert_says(text: &impl ToString, words: &[&str]) {
    let text = text.to_string();
    for word in words {
        assert!(text.contains(word), "`{word}` is not in: {text}");
    }
}

/// The modules that have a tensor ending in `suffix`.
pub fn modules_with<'a>(model: &'a Model, suffix: &str) -> Vec<&'a str> {
    model.keys().filter_map(|name| name.strip_suffix(suffix)).collect()
}

pub fn relative_rms(found: &Tensor, original: &Tensor) -> f64 {
    assert_eq!(found.shape, original.shape);
    let pairs = found
        .values()
        .into_iter()
        .zip(original.values())
        .map(|(found, original)| (f64::from(found), f64::from(original)));
    let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (found, original)| {
        (error + (found - original).powi(2), size + original.powi(2))
    });
    (error / size).sqrt()
}
