//! The `failopen` binary.

/// glibc's allocator keeps what a thread has freed for that thread, which takes the process past its memory formula.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    failopen::main()
}
