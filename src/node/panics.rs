//! Makes a panic on any thread the end of the process, since half a broker is worse than none.

use std::{panic, process};

/// Unlike `panic = "abort"`, this holds in every build profile.
pub fn end_the_process() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::time::Duration;
    use std::{env, process, thread};

    use rustix::process::{Resource, Rlimit, setrlimit};

    use crate::config::BrokerConfig;
    use crate::runtime::{Runtime, linux};

    const PLACE: &str = "CORELOG_TEST_PANIC_PLACE";
    const DATA: &str = "CORELOG_TEST_PANIC_DATA";

    /// Runs a broker, and once that is ready has a thread beside it panic.
    fn serve_and_panic(place: &str) {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let data = format!("log.dirs={}", env::var(DATA).unwrap());
        let cpu = rustix::thread::sched_getcpu();
        let settings = [data, "listeners=PLAINTEXT://127.0.0.1:0".into(), format!("cpu.set={cpu}")];
        let _ = crate::node::process::run(BrokerConfig::load(None, &settings).unwrap().0, |_| {
            let fail = || panic!("on purpose");
            match place {
                "shard" => {
                    linux::launch("test", cpu, async move |it| it.spawn(async move { fail() }))
                        .unwrap()
                }
                _ => drop(thread::spawn(fail)),
            }
            thread::sleep(Duration::from_secs(30));
            process::exit(0);
        });
    }

    #[test]
    fn a_panic_on_any_thread_ends_the_broker() {
        if let Ok(place) = env::var(PLACE) {
            return serve_and_panic(&place);
        }
        let (program, this_test) = (env::current_exe().unwrap(), thread::current());
        for place in ["shard", "helper"] {
            let data = tempfile::tempdir_in(program.parent().unwrap()).unwrap();
            let mut child = process::Command::new(&program);
            child.args(["--exact", "--nocapture", this_test.name().unwrap()]);
            let ended = child.env(PLACE, place).env(DATA, data.path()).output().unwrap();
            let log = String::from_utf8_lossy(&ended.stderr);
            assert_eq!(ended.status.signal(), Some(libc::SIGABRT), "{place}: {log}");
            assert!(log.contains("on purpose"), "{place}: {log}");
        }
    }
}
