//! Prints the class path that the Java driver compiles against, fetching the jars if need be.

fn main() {
    println!("{}", kmirror_harness::Release::LATEST.classpath());
}
