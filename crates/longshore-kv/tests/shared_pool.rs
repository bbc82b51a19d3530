//! One pool for the ranks of a model, in real processes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use longshore_kv::{HostPool, Layout, PoolOptions, Rows};
use longshore_runtime::{Buffer, Device, Error, Result, Stream};
use longshore_testing::{all_gpus, child, is_child, on_device};

const RANKS: usize = 8;
const ROW: usize = 576;

/// Two layers of `RANKS` slots, and a pool for them.
fn cache_and_pool(stream: &Stream, fill: u8, name: &str) -> ([Buffer; 2], HostPool) {
    let cache = [0, 100].map(|layer| on_device(stream, &[fill + layer; RANKS * ROW]));
    let layers = cache.clone().map(|buffer| [Rows::dense(buffer, ROW).unwrap()]);
    (cache, HostPool::new(&layers, &PoolOptions::new(RANKS).name(name).piece_bytes(4096)).unwrap())
}

/// Saves the slot that has its number, says so, and waits to be killed.
fn be_a_rank() {
    let variable = |name| std::env::var(name).unwrap();
    let (rank, stream) =
        (variable("RANK").parse::<u8>().unwrap(), Stream::new(variable("DEVICE").parse().unwrap()).unwrap());
    let (_cache, pool) = cache_and_pool(&stream, rank + 1, &variable("POOL"));
    pool.save(&[0], &[i64::from(rank)], &stream).unwrap().synchronize().unwrap();
    println!("saved");
    let _ = std::io::stdin().lines().next();
}

#[test]
fn eight_ranks_keep_one_pool() {
    if is_child() {
        return be_a_rank();
    }
    let (name, gpus) = (format!("eight ranks {}", std::process::id()), all_gpus());
    let devices = gpus.iter().copied().cycle().take(2).chain(std::iter::repeat(Device::cpu()));
    let start = |(rank, device): (usize, Device)| {
        let variables = [("RANK", rank.to_string()), ("DEVICE", device.to_string()), ("POOL", name.clone())];
        child().envs(variables).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    };
    let mut ranks: Vec<_> = (0..RANKS).zip(devices).map(start).collect();
    for rank in &mut ranks {
        assert!(BufReader::new(rank.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap().ends_with("saved")));
    }

    let stream = Stream::new(gpus.last().copied().unwrap_or_else(Device::cpu)).unwrap();
    let load_all = |(cache, pool): ([Buffer; 2], HostPool)| {
        let slots: Vec<i64> = (0..RANKS as i64).collect();
        pool.load(&slots[..], &slots[..], &stream).unwrap().synchronize().unwrap();
        cache.map(|layer| stream.read::<u8>(&layer).unwrap())
    };
    let late = cache_and_pool(&stream, 50, &name);
    for mut rank in ranks {
        rank.kill().unwrap();
        rank.wait().unwrap();
    }
    let saved = [0, 100].map(|layer| (1..=RANKS as u8).flat_map(|rank| [rank + layer; ROW]).collect::<Vec<_>>());
    assert!(load_all(late) == saved);
    // That was the last user, so the name now makes a new pool.
    assert!(load_all(cache_and_pool(&stream, 50, &name)).concat().iter().all(|&byte| byte == 0));
}

#[test]
fn another_shape_of_the_same_size_is_refused() {
    let named = |slots| PoolOptions::new(slots).name(format!("shapes {}", std::process::id()));
    let pool = |widths: &[&[usize]], options: PoolOptions| -> Result<HostPool> {
        let rows = |&width: &usize| Rows::dense(Device::cpu().allocate(width).unwrap(), width).unwrap();
        HostPool::new(&Vec::from_iter(widths.iter().map(|layer| Vec::from_iter(layer.iter().map(rows)))), &options)
    };
    let _first = pool(&[&[256], &[512]], named(4)).unwrap();
    let others = [
        pool(&[&[512], &[256]], named(4)),
        pool(&[&[256, 512]], named(4)),
        pool(&[&[128], &[256]], named(8)),
        pool(&[&[256], &[512]], named(4).layout(Layout::LayerFirst)),
        pool(&[&[256], &[512]], named(4).contents("fp8")),
    ];
    for other in others {
        let held = "in use as 3072 bytes of pool format 1, 4 slots, page_first, 1 layers of (256 bytes), 1 layers of";
        assert!(matches!(other, Err(Error::Invalid(why)) if why.contains(held)));
    }
    assert!(pool(&[&[256], &[512]], named(4).page_slots(2).block_quota(1)).is_ok());
}
