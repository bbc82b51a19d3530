//! Memory that real processes share, and what a fork leaves working.

mod common;

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use common::{Checksum, checksums};
use longshore_runtime::internal::{Shared, registered};
use longshore_runtime::{ArgumentHint, Buffer, Device, Error, Stream};
use longshore_testing::{all_gpus, alone, child, devices, gpu, in_fork, is_child, on_device, skip};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

const LEN: usize = 1 << 16;

fn unique_name() -> String {
    format!("../{} {}", std::thread::current().name().unwrap(), std::process::id())
}

/// Another process, which obeys one line at a time.
struct Rank {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Rank {
    fn start(device: Device, name: &str) -> Self {
        let mut command = child();
        command.env("RANK_DEVICE", device.to_string()).env("RANK_NAME", name);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut rank = Self { answers: BufReader::new(process.stdout.take().unwrap()).lines(), process };
        rank.tell("hello");
        rank
    }

    fn tell(&mut self, command: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    fn answer(&mut self) -> u64 {
        let answer = self.answers.find_map(|line| line.unwrap().split_once("answer: ")?.1.parse().ok());
        answer.expect("the rank ended")
    }

    fn ask(&mut self, command: &str) -> u64 {
        self.tell(command);
        self.answer()
    }

    /// Stops it wherever it is for the length of `work`.
    fn stopped<T>(&self, work: impl FnOnce() -> T) -> T {
        let process = Pid::from_child(&self.process);
        kill_process(process, Signal::STOP).unwrap();
        assert!(waitpid(Some(process), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
        let result = work();
        kill_process(process, Signal::CONT).unwrap();
        result
    }

    /// The other side. A word goes through the rank's own device both ways.
    fn serve() {
        let (device, name) = (std::env::var("RANK_DEVICE").unwrap(), std::env::var("RANK_NAME").unwrap());
        let device: Device = device.parse().unwrap();
        let (stream, mut memory) = (Stream::new(device).unwrap(), None);
        for line in std::io::stdin().lines() {
            let line = line.unwrap();
            let (command, n) = line.split_once(' ').map_or((&*line, 0), |(command, n)| (command, n.parse().unwrap()));
            let word = || memory.as_ref().map(|memory: &Buffer| memory.slice(8 * n, 8).unwrap());
            let answer = match command {
                "hello" => 0,
                "open" => {
                    memory = Some(device.open_shared(&name, LEN, "words").unwrap());
                    segment_at(memory.as_ref().unwrap().address())
                }
                "open-without-end" => {
                    println!("answer: 0");
                    loop {
                        device.open_shared(&name, LEN, "words").unwrap();
                    }
                }
                "stall-while-opening" => {
                    let stall = |_| {
                        println!("answer: 0");
                        std::thread::sleep(Duration::from_secs(600));
                    };
                    let shared = Shared::open(device, &name, "words", "len", LEN, 0).unwrap();
                    shared.pin(device, 0..LEN, LEN, &stall).unwrap().address()
                }
                "write" if device.is_cpu() => {
                    stream.write(&word().unwrap(), &[4 * n as u64 + 4]).map(|()| n as u64 + 1).unwrap()
                }
                "write" => {
                    let kernel = Checksum::<511>::new(device).unwrap();
                    let written = kernel.launch(&stream, ArgumentHint::None, &word().unwrap(), 0).unwrap();
                    stream.synchronize().unwrap();
                    written
                }
                "read" => {
                    let own = on_device(&stream, &[0u64]);
                    stream.copy(&own, &word().unwrap()).unwrap();
                    checksums(&stream, &own)[0]
                }
                _ => panic!("{line}"),
            };
            println!("answer: {answer}");
        }
    }
}

/// By SIGKILL, so that the rank tidies nothing.
impl Drop for Rank {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn ranks(devices: impl IntoIterator<Item = Device>, name: &str) -> Vec<Rank> {
    let mut ranks: Vec<_> = devices.into_iter().map(|device| Rank::start(device, name)).collect();
    ranks.iter_mut().for_each(|rank| _ = rank.answer());
    ranks
}

/// The id of the System V segment that is mapped at `address`.
fn segment_at(address: u64) -> u64 {
    let id = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| fields[4].parse().unwrap())
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(id).unwrap()
}

fn exists(segment: u64) -> bool {
    // SAFETY: zero is valid for the struct, and the kernel writes only to it.
    unsafe { libc::shmctl(segment as i32, libc::IPC_STAT, &mut std::mem::zeroed()) == 0 }
}

#[test]
fn ranks_that_start_together_share_one_memory_until_the_last_is_killed() {
    if is_child() {
        return Rank::serve();
    }
    let gpus = all_gpus().into_iter().cycle().take(2);
    let mut ranks = ranks(gpus.chain([Device::cpu(); 6]), &unique_name());
    ranks.iter_mut().for_each(|rank| rank.tell("open"));
    let segments: Vec<_> = ranks.iter_mut().map(Rank::answer).collect();
    assert!(segments.iter().all(|&segment| segment == segments[0]), "{segments:?}");

    let written: Vec<_> = ranks.iter_mut().enumerate().map(|(n, rank)| rank.ask(&format!("write {n}"))).collect();
    while !ranks.is_empty() {
        for rank in &mut ranks {
            assert!((0..written.len()).map(|n| rank.ask(&format!("read {n}"))).eq(written.iter().copied()));
        }
        assert!(exists(segments[0]));
        ranks.pop();
    }
    assert!(!exists(segments[0]));
}

#[test]
fn a_creator_that_stalls_and_is_killed_half_way_harms_nobody() {
    if is_child() {
        return Rank::serve();
    }
    let (device, name) = (*devices().last().unwrap(), unique_name());
    let mut ranks = ranks([Device::cpu(), device], &name);
    ranks[1].ask("stall-while-opening");
    let segment = ranks[0].ask("open");
    ranks.pop();

    let written = ranks[0].ask("write 0");
    let memory = device.open_shared(&name, LEN, "words").unwrap();
    assert_eq!(checksums(&Stream::new(device).unwrap(), &memory)[0], written, "a late rank must change nothing");
    drop((ranks, memory));
    assert!(!exists(segment));
}

#[test]
fn a_creator_that_is_stopped_at_any_point_holds_up_nobody() {
    if is_child() {
        return Rank::serve();
    }
    let (name, mut rng) = (unique_name(), fastrand::Rng::with_seed(0));
    let mut ranks = ranks([Device::cpu()], &name);
    ranks[0].ask("open-without-end");
    for _ in 0..100 {
        std::thread::sleep(Duration::from_micros(rng.u64(..1000)));
        let (names, (sender, receiver)) = ([format!("{name} too"), name.clone()], std::sync::mpsc::channel());
        let open = move || sender.send(names.map(|name| Device::cpu().open_shared(&name, LEN, "words").err()));
        let errors = ranks[0].stopped(|| {
            std::thread::spawn(open);
            receiver.recv_timeout(Duration::from_secs(60))
        });
        assert_eq!(errors, Ok([None, None]));
    }
}

#[test]
fn callers_that_race_for_a_stale_name_get_one_memory() {
    let name = unique_name();
    for _ in 0..200 {
        let start = std::sync::Barrier::new(4);
        let open = || {
            start.wait();
            Device::cpu().open_shared(&name, LEN, "words").unwrap()
        };
        let memories =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|caller| caller.join().unwrap()));
        let segments = memories.each_ref().map(|memory| segment_at(memory.address()));
        assert_eq!(segments, [segments[0]; 4]);
    }
}

#[test]
fn another_shape_is_refused_while_the_name_is_in_use() {
    let (cpu, name) = (Device::cpu(), unique_name());
    alone(&[], || {
        let (stream, memory) = (Stream::new(cpu).unwrap(), cpu.open_shared(&name, 8, "one word").unwrap());
        stream.write(&memory, &[7u64]).unwrap();
        let refusal = |len, layout: &str| cpu.open_shared(&name, len, layout).unwrap_err().to_string();
        assert!(["as 8 bytes of one word", "not as 9 bytes"].iter().all(|part| refusal(9, "one word").contains(part)));
        assert!(refusal(8, "two halves").contains("is in use"));
        assert!(refusal(usize::MAX, "one word").contains("is in use"));
        assert!(refusal(8, "one word\nand small print").contains("is in use"));
        assert_eq!(stream.read::<u64>(&memory).unwrap(), [7]);

        drop(memory);
        assert!(refusal(usize::MAX, "").contains("are available"));
        assert_eq!(stream.read::<u64>(&cpu.open_shared(&name, 16, "two words").unwrap()).unwrap(), [0, 0]);
        assert!(cpu.open_shared("", 8, "").is_err());
    });
}

#[test]
fn another_user_cannot_open_it() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can become another user");
    }
    alone(&[], || {
        let (cpu, name) = (Device::cpu(), unique_name());
        let (stream, memory) = (Stream::new(cpu).unwrap(), cpu.open_shared(&name, 8, "").unwrap());
        stream.write(&memory, &[7u64]).unwrap();
        let segment = segment_at(memory.address()) as i32;
        // SAFETY: the calls take only numbers.
        assert!(in_fork(|| unsafe {
            assert_eq!(libc::setuid(65_534), 0);
            assert_eq!(libc::shmat(segment, std::ptr::null(), libc::SHM_RDONLY) as isize, -1);
            stream.read::<u64>(&cpu.open_shared(&name, 8, "").unwrap()) == Ok(vec![0])
        }));
    });
}

#[test]
fn a_child_forked_after_work_on_the_cpu_can_use_every_device() {
    alone(&[], || {
        let works = |device: Device| {
            let memory = registered(device, "len", 2 << 16, 1 << 16, &|_| ()).unwrap();
            let stream = Stream::new(device).unwrap();
            stream.fill(&memory, 3).unwrap();
            stream.read::<u8>(&memory).unwrap().iter().all(|&byte| byte == 3)
        };
        assert!(works(Device::cpu()));
        assert!(in_fork(|| devices().into_iter().all(works)));
    });
}

#[test]
fn a_child_forked_after_work_on_a_gpu_gets_a_clear_error() {
    let Some(gpu) = gpu() else { return };
    alone(&[], || {
        let (stream, cpu) = (Stream::new(gpu).unwrap(), Stream::new(Device::cpu()).unwrap());
        let (own, shared) = (on_device(&stream, &[5u8]), gpu.open_shared(&unique_name(), LEN, "").unwrap());
        let mut held = Some(shared.clone());
        assert!(in_fork(|| {
            let is_clear = |error| matches!(error, Some(Error::Unavailable(why)) if why.contains("was forked"));
            assert!(is_clear(gpu.allocate(1).err()) && is_clear(stream.read::<u8>(&own).err()));
            assert!(is_clear(cpu.read::<u8>(&held.take().unwrap()).err()));
            // It would otherwise keep the memory after the last rank has gone.
            !std::fs::read_to_string("/proc/self/maps").unwrap().contains("SYSV")
        }));
        assert_eq!(stream.read::<u8>(&own).unwrap(), [5]);
    });
}
