//! An unmodified program on `cudarc::nccl`, with two ranks in one thread. Start it through `allfold run`.

use cudarc::driver::{CudaContext, CudaSlice};
use cudarc::nccl::{Comm, ReduceOp, group_end, group_start};

const COUNT: usize = 5000;

fn main() -> anyhow::Result<()> {
    let gpus = CudaContext::device_count()? as usize;
    let streams = [0, 1].map(|rank| CudaContext::new(rank % gpus).and_then(|it| it.new_stream()).unwrap());
    let ranks = Comm::from_devices(streams.to_vec()).unwrap();
    let input = |rank: usize| Vec::from_iter((0..2 * COUNT).map(|at| (at + 7 * rank) as f32));
    let sum = Vec::from_iter((0..2 * COUNT).map(|at| (2 * at + 7) as f32));

    type Call = fn(&Comm, &CudaSlice<f32>, &mut CudaSlice<f32>);
    let calls: [(&str, Call, [Vec<f32>; 2]); 5] = [
        (
            "all_reduce",
            |it, from, to| _ = it.all_reduce(from, to, &ReduceOp::Sum).unwrap(),
            [sum.clone(), sum.clone()],
        ),
        ("broadcast", |it, from, to| _ = it.broadcast(Some(from), to, 1).unwrap(), [input(1), input(1)]),
        (
            "all_gather",
            |it, from, to| _ = it.all_gather(from, to).unwrap(),
            [0, 1].map(|_| [input(0), input(1)].concat()),
        ),
        (
            "reduce_scatter",
            |it, from, to| _ = it.reduce_scatter(from, to, &ReduceOp::Sum).unwrap(),
            [sum[..COUNT].to_vec(), sum[COUNT..].to_vec()],
        ),
        (
            "send and recv",
            |it, from, to| {
                _ = it.send(from, 1 - it.rank() as i32).and(it.recv(to, 1 - it.rank() as i32)).unwrap()
            },
            [input(1), input(0)],
        ),
    ];
    for (name, call, expected) in calls {
        let inputs = [0, 1].map(|rank| streams[rank].clone_htod(&input(rank)).unwrap());
        let mut outputs = [0, 1].map(|rank| streams[rank].alloc_zeros::<f32>(expected[rank].len()).unwrap());
        group_start().unwrap();
        (0..2).for_each(|rank| call(&ranks[rank], &inputs[rank], &mut outputs[rank]));
        group_end().unwrap();
        for rank in 0..2 {
            anyhow::ensure!(streams[rank].clone_dtoh(&outputs[rank])? == expected[rank], "{name} is wrong");
        }
    }
    let threads = std::fs::read_dir("/proc/self/task")?.flatten();
    let mut names = threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("comm")));
    anyhow::ensure!(names.any(|name| name.starts_with("allfold")), "another library has done the work");
    println!("cudarc: all results are right");
    Ok(())
}
