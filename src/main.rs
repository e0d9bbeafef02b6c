//! The `failopen` binary.

fn main() -> std::process::ExitCode {
    failopen::main()
}
