//! Nothing in the executor keeps threads from working at once.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use ckptforge_store::Destination;

use crate::{
    Checkpoint, Contents, Dtype, Executor, Origin, Plan, Prepared, Progress, Result, Spec, Tensor, Transform,
    Units,
};

const THREADS: usize = 64;

/// Lets no block end until every thread is inside one.
#[derive(Clone, Default)]
struct Meeting(Arc<(Mutex<usize>, Condvar)>);

impl Transform for Meeting {
    fn run(&self, _: &[Prepared], _: Range<u64>, _: &mut [&mut [u8]]) -> Result<()> {
        let (arrived, bell) = &*self.0;
        let mut arrived = arrived.lock().unwrap();
        *arrived += 1;
        bell.notify_all();
        let (arrived, _) =
            bell.wait_timeout_while(arrived, Duration::from_secs(120), |count| *count < THREADS).unwrap();
        assert!(*arrived >= THREADS, "only {arrived} threads had work");
        Ok(())
    }
}

#[test]
fn sixty_four_threads_all_have_work_on_one_tensor_on_many_and_on_many_files() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(THREADS).build().unwrap();
    for (tensors, blocks, shard_bytes) in [(1, 1024, u64::MAX), (1024, 1, u64::MAX), (24, 48, 100)] {
        let meeting = Meeting::default();
        let folder = tempfile::tempdir().unwrap();
        let tensor = |index: usize| {
            let units = Units { count: blocks as u64, cost: 16 << 20 };
            let spec = Spec::new(Dtype::U8, [blocks]);
            let [tensor] = Tensor::computed(meeting.clone(), [], units, [(spec, 1)]);
            (index.to_string(), tensor)
        };
        let checkpoint = Checkpoint { tensors: (0..tensors).map(tensor).collect(), ..Checkpoint::default() };
        let destination =
            Destination::new(&folder.path().join("out"), false, Default::default(), &[]).unwrap();
        let plan =
            Plan::new(Contents { checkpoint, ..Contents::default() }, &destination, shard_bytes, ().into())
                .unwrap();
        let write = || {
            Executor::new(&Progress::default()).write(&plan, &Origin::default(), &destination, |_, _| Ok(()))
        };
        assert_eq!(pool.install(write).unwrap().bytes, (tensors * blocks) as u64);
    }
}
