//! The safe Rust API. One body runs on slices, and on cudarc's buffers and streams.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold::Reduction::{Average, Max, Min, Product, ScaledSumAt, Sum};
use allfold::{
    Bool, Builder, Communicator, DataMut, Element, ErrorKind, Group, Host, Input, Op, Output, Stream,
    UniqueId,
};
use anyhow::Result;
use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use num_complex::Complex;

use crate::world::World;

trait Place: Stream + Sized {
    type Buffer<T: Pod>: Input<T, Self>
        + Output<T, Self>
        + DataMut<Item = T, Stream = Self, Owned = Self::Buffer<T>>;
    fn put<T: Pod>(&self, data: &[T]) -> Self::Buffer<T>;
    fn get<T: Pod>(&self, buffer: &Self::Buffer<T>) -> Vec<T>;
}

impl Place for Host {
    type Buffer<T: Pod> = Vec<T>;

    fn put<T: Pod>(&self, data: &[T]) -> Vec<T> {
        data.to_vec()
    }

    fn get<T: Pod>(&self, buffer: &Vec<T>) -> Vec<T> {
        buffer.clone()
    }
}

impl Place for Arc<CudaStream> {
    type Buffer<T: Pod> = CudaSlice<T>;

    fn put<T: Pod>(&self, data: &[T]) -> CudaSlice<T> {
        // cudarc copies only its own types, and cannot allocate nothing.
        let bytes = self.clone_htod(&[bytemuck::cast_slice(data), &[0u8]].concat()).unwrap();
        self.synchronize().unwrap();
        // SAFETY: the allocation holds the elements, and now has this owner alone.
        unsafe { self.upgrade_device_ptr(bytes.leak(), data.len()) }
    }

    fn get<T: Pod>(&self, buffer: &CudaSlice<T>) -> Vec<T> {
        // SAFETY: any element is bytes.
        let bytes = unsafe { buffer.transmute::<u8>(buffer.num_bytes()) }.unwrap();
        let bytes = self.clone_dtoh(&bytes).unwrap();
        bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }
}

pub fn operations(world: &mut World) -> Result<()> {
    match world.sites[0].context() {
        None => all_on(world, &Host),
        Some(context) => all_on(world, &CudaContext::new(context.device().ordinal())?.new_stream()?),
    }
}

/// For a sparse job with a host for each rank.
pub fn barrier_makes_few_links(world: &mut World) -> Result<()> {
    match world.sites[0].context() {
        None => barrier_on(world, &Host),
        Some(context) => barrier_on(world, &CudaContext::new(context.device().ordinal())?.new_stream()?),
    }
}

fn barrier_on(world: &mut World, place: &impl Place) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(200);
    let id = UniqueId::from_bytes(world.new_id()?.0);
    let communicator = Builder::new(id, world.own.start, world.ranks, place.location())?.join()?;
    let mut byte = place.put(&[0u8]);
    communicator.run(Op::all_reduce_in_place(place, &mut byte, Sum))?;
    communicator.synchronize()?;
    let bytes = communicator.gpu_bytes();
    for late in [0, world.ranks - 1] {
        let start = Instant::now();
        world.worker.barrier()?;
        if communicator.rank() == late {
            std::thread::sleep(DELAY);
        }
        communicator.barrier()?;
        assert!(start.elapsed() >= DELAY, "it has ended before rank {late} came");
    }
    assert_eq!(communicator.gpu_bytes(), bytes);
    Ok(communicator.close()?)
}

pub fn windows_span_hosts(world: &mut World) -> Result<()> {
    let (rank, id) = (world.own.start, UniqueId::from_bytes(world.new_id()?.0));
    let communicator = Builder::new(id, rank, world.ranks, Host.location())?.join()?;
    Rank { communicator: &communicator, place: &Host }.one_sided()?;
    Ok(communicator.close()?)
}

fn all_on(world: &mut World, place: &impl Place) -> Result<()> {
    let id = UniqueId::from_bytes(world.new_id()?.0).to_string();
    let builder = Builder::new(
        format!(" {}\r\n", id.to_uppercase()).parse()?,
        world.own.start,
        world.ranks,
        place.location(),
    )?;
    let communicator = builder.reproducible(true).join()?;
    let rank = Rank { communicator: &communicator, place };
    rank.even()?;
    rank.short_calls()?;
    rank.uneven()?;
    rank.types()?;
    rank.one_sided()?;
    rank.misuses()?;
    rank.waits(world)?;
    Ok(communicator.close()?)
}

struct Rank<'a, P> {
    communicator: &'a Communicator,
    place: &'a P,
}

/// Runs `Op::$name(place, input, output, …)` with an output of zeros, and asserts that output.
macro_rules! check {
    ($this:expr, $name:ident($input:expr $(, $rest:expr)*) == $expected:expr) => {{
        let (input, expected): (Vec<_>, Vec<_>) = ($input.into_iter().collect(), $expected.into_iter().collect());
        let (from, mut to) = ($this.place.put(&input), $this.place.put(&bytemuck::zeroed_vec(expected.len())));
        $this.communicator.run(Op::$name($this.place, &from, &mut to $(, $rest)*))?;
        assert_eq!($this.place.get(&to), expected, stringify!($name));
    }};
}

impl<P: Place> Rank<'_, P> {
    fn numbers(&self) -> (usize, usize) {
        (self.communicator.rank(), self.communicator.ranks())
    }

    fn even(&self) -> Result<()> {
        let (rank, ranks) = self.numbers();
        let (at_root, sum_below) = (usize::from(rank == 1), |end: usize| (1..=end as u32).sum::<u32>());
        let own = rank as u32 + 1;
        check!(self, all_reduce([own, 2], Sum) == [sum_below(ranks), 2 * ranks as u32]);
        check!(self, reduce([own], 1, Max) == vec![ranks as u32; at_root]);
        check!(
            self,
            reduce_scatter((0..ranks as u32).map(|to| to * own), Sum) == [rank as u32 * sum_below(ranks)]
        );
        check!(self, scan([own], Sum) == [sum_below(rank + 1)]);
        check!(self, exclusive_scan([own], Sum) == [sum_below(rank)]);
        // Three bytes are no type of NCCL's.
        let letter = |from: usize, to: usize| [from as u8, to as u8, 7];
        check!(self, all_gather([letter(rank, 0)]) == (0..ranks).map(|from| letter(from, 0)));
        check!(
            self,
            all_to_all((0..ranks).map(|to| letter(rank, to))) == (0..ranks).map(|from| letter(from, rank))
        );
        check!(self, gather([letter(rank, 1)], 1) == (0..ranks * at_root).map(|from| letter(from, 1)));
        check!(self, scatter((0..ranks * at_root).map(|to| letter(1, to)), 1) == [letter(1, rank)]);

        let Self { communicator, place } = *self;
        let (mut data, mut passed) = (place.put(&[letter(rank, 0)]), place.put(&[[0; 3]]));
        let mut group = Group::new();
        group.add(communicator, Op::send(place, &data, (rank + 1) % ranks))?;
        group.add(communicator, Op::receive(place, &mut passed, (rank + ranks - 1) % ranks))?;
        group.submit()?;
        communicator.run(Op::broadcast(place, &mut data, 2))?;
        assert_eq!(
            [place.get(&data), place.get(&passed)],
            [[letter(2, 0)], [letter((rank + ranks - 1) % ranks, 0)]]
        );
        Ok(())
    }

    fn short_calls(&self) -> Result<()> {
        let (&Self { communicator, place }, (rank, ranks)) = (self, self.numbers());
        let (own, for_each) =
            (|| place.put(&[rank + 1]), place.put(&Vec::from_iter((0..ranks).map(|to| 10 * rank + to))));
        let (numbers, total) = (Vec::from_iter(1..=ranks), |end: usize| (1..=end).sum::<usize>());
        let after = |call: &dyn Fn(&mut P::Buffer<usize>) -> allfold::Result<()>| {
            let mut data = own();
            call(&mut data).map(|()| place.get::<usize>(&data)[0])
        };
        assert_eq!(after(&|data| communicator.all_reduce(data, Sum))?, total(ranks));
        assert_eq!(
            after(&|data| communicator.reduce(data, 1, Max))?,
            if rank == 1 { ranks } else { rank + 1 }
        );
        assert_eq!(after(&|data| communicator.scan(data, Sum))?, total(rank + 1));
        assert_eq!(after(&|data| communicator.broadcast(data, 2))?, 3);
        assert_eq!(after(&|data| communicator.scatter(&for_each, data, 1))?, 10 + rank);
        let pass = |data: &mut P::Buffer<usize>| match rank {
            0 => communicator.receive(data, 2),
            2 => communicator.send(data, 0),
            _ => Ok(()),
        };
        assert_eq!(after(&pass)?, if rank == 0 { 3 } else { rank + 1 });
        assert_eq!(place.get::<usize>(&communicator.all_gather(&own())?), numbers);
        let gathered = communicator.gather(&own(), 1)?.map(|all| place.get::<usize>(&all));
        assert_eq!(gathered, (rank == 1).then_some(numbers));
        let column = Vec::from_iter((0..ranks).map(|from| 10 * from + rank));
        assert_eq!(place.get::<usize>(&communicator.all_to_all(&for_each)?), column);
        assert_eq!(
            place.get::<usize>(&communicator.reduce_scatter(&for_each, Sum)?),
            [column.iter().sum::<usize>()]
        );
        let uneven = communicator.all_to_all(&own()).err().expect("one element does not divide");
        assert_eq!(uneven.to_string(), format!("1 elements do not divide among {ranks} ranks"));
        Ok(communicator.barrier()?)
    }

    fn uneven(&self) -> Result<()> {
        let (rank, ranks) = self.numbers();
        // Rank 0 has nothing for itself.
        let count = |from: usize, to: usize| 1001 * from + 3 * to;
        let part = |from, to| (0..count(from, to)).map(move |at| [from as u16, to as u16, at as u16]);
        let (all, of_root) = (|| 0..ranks, || 0..if rank == 1 { ranks } else { 0 });
        let counts = |count: &dyn Fn(usize) -> usize| all().map(count).collect::<Vec<_>>();
        let (to_0, from_0) = (counts(&|from| count(from, 0)), counts(&|to| count(0, to)));
        let (sent, received) = (counts(&|to| count(rank, to)), counts(&|from| count(from, rank)));
        check!(self, all_gather_v(part(rank, 0), &to_0) == all().flat_map(|from| part(from, 0)));
        check!(self, gather_v(part(rank, 0), &to_0, 1) == of_root().flat_map(|from| part(from, 0)));
        check!(self, scatter_v(of_root().flat_map(|to| part(0, to)), &from_0, 1) == part(0, rank));
        check!(
            self,
            all_to_all_v(all().flat_map(|to| part(rank, to)), &sent, &received)
                == all().flat_map(|from| part(from, rank))
        );
        let numbers = |to| part(to, 0).map(|it| i32::from(it[0] + it[2]));
        check!(
            self,
            reduce_scatter_v(all().flat_map(numbers), &to_0, Sum)
                == numbers(rank).map(|it| it * ranks as i32)
        );
        Ok(())
    }

    fn types(&self) -> Result<()> {
        let (rank, ranks) = self.numbers();
        self.sums(|it| -(it as i16))?;
        self.sums(|it| it as u16)?;
        self.sums(|it| [-(it as isize), 2 * it as isize, 0])?;
        self.sums(|it| half::f16::from_f32(it as f32))?;
        self.sums(|it| half::bf16::from_f32(it as f32))?;
        self.sums(|it| float8::F8E4M3::from_f32(it as f32))?;
        self.sums(|it| float8::F8E5M2::from_f32(it as f32))?;
        self.sums(|it| Complex::new(it as f32, -2.0 * it as f32))?;
        self.sums(|it| Complex::new(it as f64, 0.5 * it as f64))?;
        check!(self, all_reduce([rank as i16 - 1], Min) == [-1]);
        let truths = [false, rank == ranks - 1, true].map(Bool::from);
        check!(self, all_reduce(truths, Sum) == [false, true, true].map(Bool::from));
        check!(self, all_reduce(truths, Product) == [false, false, true].map(Bool::from));
        Ok(())
    }

    fn sums<T: Element + Debug + PartialEq>(&self, number: impl Fn(usize) -> T) -> Result<()> {
        check!(self, all_reduce([number(1); 3], Sum) == [number(self.communicator.ranks()); 3]);
        Ok(())
    }

    /// Rank `r`'s part has `r` elements more than there are ranks.
    fn one_sided(&self) -> Result<()> {
        let (&Self { communicator, place }, (rank, ranks)) = (self, self.numbers());
        let (window, own) =
            (communicator.window::<[u16; 3]>(ranks + rank)?, place.put(&[[rank as u16 + 1; 3]]));
        let mut group = Group::new();
        for peer in 0..ranks {
            group.add(communicator, Op::put(place, &own, &window, peer, rank))?;
            group.add(communicator, Op::signal(place, peer))?;
        }
        (0..ranks).try_for_each(|peer| group.add(communicator, Op::wait_for_signals(place, peer, 1)))?;
        group.submit()?;
        communicator.run(Op::barrier(place))?;
        let mut last = place.put(&vec![[9; 3]; ranks]);
        communicator.run(Op::get(place, &window, 1, 1, &mut last))?;
        assert_eq!(place.get(&last), Vec::from_iter((2..=ranks as u16).chain([0]).map(|it| [it; 3])));

        let beyond = communicator.run(Op::get(place, &window, 0, 1, &mut last)).unwrap_err();
        assert!(beyond.to_string().contains("at byte 6 do not lie within rank 0's part"), "{beyond}");
        let other = communicator.split(Some(0), 0)?.join()?.expect("it has a colour");
        let foreign = other.run(Op::put(place, &own, &window, 0, 0)).unwrap_err();
        assert!(foreign.to_string().contains("another communicator's"), "{foreign}");
        Ok(())
    }

    /// Each is refused on this rank alone, and leaves the communicator usable.
    fn misuses(&self) -> Result<()> {
        let (Self { communicator, place }, ranks) = (self, self.communicator.ranks());
        let refused = |op: Op, words: &str| {
            let error = communicator.run(op).unwrap_err();
            assert!(error.kind() == ErrorKind::Argument && error.to_string().contains(words), "{error}");
        };
        let (two, mut one, place) = (place.put(&[1u32, 2]), place.put(&[0u32]), *place);
        refused(Op::all_reduce(place, &two, &mut one, Sum), "the output has 1 elements, but must have 2");
        refused(Op::all_gather(place, &two, &mut one), &format!("must have {}", 2 * ranks));
        refused(Op::all_to_all(place, &two, &mut one), "the input has 2 elements");
        refused(Op::all_gather_v(place, &two, &mut one, &[2]), &format!("1 counts for {ranks} ranks"));
        refused(Op::all_gather_v(place, &two, &mut one, &vec![usize::MAX; ranks]), "but must have");
        refused(Op::gather_v(place, &two, &mut one, &[], ranks), &format!("root is {ranks}"));
        refused(Op::send(place, &two, ranks), &format!("peer is {ranks}"));
        refused(Op::all_reduce_in_place(place, &mut one, ScaledSumAt(8)), "only a raw call");
        refused(Op::all_reduce_in_place(place, &mut place.put(&[Bool::from(true)]), Average), "truth values");
        refused(Op::all_reduce_in_place(place, &mut place.put(&[Complex::new(1f32, 0.0)]), Max), "complex");
        if place.location() != Host.location() {
            refused(Op::broadcast(&Host, &mut [0u8], 0), "the stream is on Host");
        }

        let mut dropped = Group::new();
        dropped.add(communicator, Op::all_reduce_in_place(place, &mut one, Sum))?;
        drop(dropped);
        self.sums(|it| it as u64)
    }

    /// Rank 0 comes to a barrier only after the others have found that it holds them.
    fn waits(&self, world: &mut World) -> Result<()> {
        let Self { communicator, place } = *self;
        let is_early = place.location() != Host.location() && communicator.rank() > 0;
        if is_early {
            communicator.run(Op::barrier(place))?;
            assert!(!communicator.synchronize_within(Duration::from_millis(50))?);
        }
        world.worker.barrier()?;
        if !is_early {
            communicator.run(Op::barrier(place))?;
        }
        futures_executor::block_on(communicator.finished())?;
        assert!(communicator.synchronize_within(Duration::ZERO)?);
        Ok(())
    }
}
