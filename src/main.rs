//! The `ckptforge` command.

fn main() -> std::process::ExitCode {
    ckptforge_cli::main()
}
