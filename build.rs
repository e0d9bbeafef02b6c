//! Keeps a build that does not read `.cargo/config.toml`, such as `cargo install --git`, as quick to start as any other.
//!
//! By default AWS-LC times the CPU for some 70 ms before its first random number. The variable that turns this off can
//! come only from Cargo's configuration or the environment, and there is no Cargo feature. Where the variable is unset,
//! this has the linker answer the one other question on which AWS-LC takes its entropy from the kernel. The result is
//! the same source as with the variable. Released binaries are built with the variable, and so without this.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const VARIABLE: &str = "AWS_LC_SYS_NO_JITTER_ENTROPY";

/// In this version of aws-lc-sys, its only caller is `use_opt_out_cpu_jitter_entropy`. Check that before you name another
/// version. With any other, the symbol does not exist, and AWS-LC keeps its default.
const SYMBOL: &str = "aws_lc_0_48_0_CRYPTO_get_vm_ube_supported";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    if env::var_os(VARIABLE).is_some() || env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let source = Path::new(&env::var("OUT_DIR")?).join("kernel_entropy.c");
    fs::write(&source, format!("int __wrap_{SYMBOL}(void) {{ return 1; }}\n"))?;
    for object in cc::Build::new().file(source).try_compile_intermediates()? {
        println!("cargo::rustc-link-arg-bins={}", object.display());
    }
    println!("cargo::rustc-link-arg-bins=-Wl,--wrap={SYMBOL}");
    Ok(())
}
