//! What Linux says about a process.

use crate::support::sidecar::Process;

fn read(process: &Process, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{file}", process.0.id())).unwrap()
}

/// A field of its status, such as `RssAnon` or `VmHWM`, in MiB.
pub fn memory(process: &Process, field: &str) -> f64 {
    let status = read(process, "status");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// User and system time of all its threads, living or not, in seconds. It ticks a hundred times a second.
pub fn cpu_time(process: &Process) -> f64 {
    let stat = read(process, "stat");
    stat.rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}

pub fn descriptors(process: &Process) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", process.0.id())).unwrap().count()
}
