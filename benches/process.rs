//! What Linux says about a process.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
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

/// A command's seconds and peak MiB, and its output. That must come last and be more than a small socket buffer
/// holds, so that the process is still there to be asked.
pub fn time_and_peak(command: &mut Command) -> ((f64, f64), String) {
    let ((mut pipe, theirs), mut output) = (UnixStream::pair().unwrap(), vec![0]);
    socket2::SockRef::from(&theirs).set_send_buffer_size(4096).unwrap();
    let start = Instant::now();
    let process = Process(command.stdout(OwnedFd::from(theirs)).stderr(Stdio::null()).spawn().unwrap());
    // The command holds its end open until it is given another.
    command.stdout(Stdio::null());
    pipe.read_exact(&mut output).unwrap();
    let measured = (start.elapsed().as_secs_f64(), memory(&process, "VmHWM"));
    pipe.read_to_end(&mut output).unwrap();
    (measured, String::from_utf8(output).unwrap())
}
