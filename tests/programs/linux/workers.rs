//! An ordinary Rust program: threads, a channel, a panic that is caught, and a child process.

use std::{env, process::Command, sync::mpsc, thread};

#[inline(never)]
fn collatz_steps(start: u64) -> usize {
    std::iter::successors(Some(start), |&n| (n > 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 }))
        .count()
}

fn main() {
    if env::args().len() > 1 {
        return println!("child");
    }
    let (sender, results) = mpsc::channel();
    for worker in 0..4 {
        let sender = sender.clone();
        thread::spawn(move || sender.send((1..5000).map(|n| collatz_steps(4 * n + worker)).sum::<usize>()));
    }
    drop(sender);
    println!("{} steps", results.iter().sum::<usize>());
    println!("panicked: {}", thread::spawn(|| panic!("on purpose")).join().is_err());
    let child = Command::new(env::current_exe().unwrap()).arg("child").output().unwrap();
    print!("{}", String::from_utf8(child.stdout).unwrap());
}
