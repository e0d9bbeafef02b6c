//! What Linux says about a process.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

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

/// A command's seconds and peak MiB, and its output. That must come last and be more than a pipe holds, so that the
/// process is still there to be asked.
pub fn time_and_peak(command: &mut Command) -> ((f64, f64), String) {
    let start = Instant::now();
    let mut process = Process(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let (mut pipe, mut output) = (process.0.stdout.take().unwrap(), vec![0]);
    pipe.read_exact(&mut output).unwrap();
    let measured = (start.elapsed().as_secs_f64(), memory(&process, "VmHWM"));
    pipe.read_to_end(&mut output).unwrap();
    (measured, String::from_utf8(output).unwrap())
}
