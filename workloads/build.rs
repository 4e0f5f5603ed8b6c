//! The freestanding target links position-independent kernels by default. A workload has no loader
//! to relocate it, so link it as Linux links a classic static executable.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("none") {
        for argument in ["--no-pie", "--image-base=0x400000", "--build-id=sha1"] {
            println!("cargo::rustc-link-arg-bins={argument}");
        }
    }
}
