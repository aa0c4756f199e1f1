//! The ZooKeeper that is installed on this machine, run as one server on a loopback port.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, bail, ensure};

use super::child::Child;

const DEBIAN_JAR: &str = "/usr/share/java/zookeeper.jar";
/// Debian's jar names no logger, and says nothing without one.
const DEBIAN_LOGGER: &str = "/usr/share/java/slf4j-simple.jar";
const MAIN_CLASS: &str = "org.apache.zookeeper.server.ZooKeeperServerMain";
/// A quick start and a small footprint count for more here than peak speed.
const JAVA_FLAGS: [&str; 4] = [
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Dzookeeper.jmx.log4j.disable=true",
];
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// A running ZooKeeper. It is killed when this is dropped or this process ends, which loses
/// nothing that it has acknowledged.
pub struct Server {
    pub(super) child: Child,
    address: SocketAddr,
}

impl Server {
    /// Returns once it answers. It keeps its settings, data and log in `directory`, and goes on
    /// from what an earlier run left there.
    pub fn start(port: u16, directory: &Path) -> anyhow::Result<Self> {
        let class_path = class_path()?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        // Or else another ZooKeeper's answer could be taken for ours.
        TcpListener::bind(address)
            .with_context(|| format!("cannot start ZooKeeper on {address}"))?;
        let settings = write_settings(address, directory)
            .with_context(|| format!("cannot write to {}", directory.display()))?;

        let java = env::var_os("JAVA_HOME").map(|home| Path::new(&home).join("bin/java"));
        let mut words = vec![java.as_ref().map_or(OsStr::new("java"), |java| java.as_os_str())];
        words.extend(JAVA_FLAGS.map(OsStr::new));
        words.extend([OsStr::new("-cp"), &class_path, MAIN_CLASS.as_ref(), settings.as_ref()]);
        let mut child = Child::spawn(&words, &directory.join("zookeeper.log"))?;

        let deadline = Instant::now() + START_TIMEOUT;
        while !is_serving(address).unwrap_or(false) {
            if let Some(status) = child.outcome()? {
                bail!("ZooKeeper ended as it started ({status}); {}", child.last_words());
            }
            ensure!(Instant::now() < deadline, "ZooKeeper does not answer; {}", child.last_words());
            thread::sleep(Duration::from_millis(50));
        }
        Ok(Self { child, address })
    }

    /// In the form of `zookeeper.connect`, once it is displayed.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn process_id(&self) -> u32 {
        self.child.id()
    }
}

fn class_path() -> anyhow::Result<OsString> {
    if let Some(home) = env::var_os("ZOOKEEPER_HOME") {
        return release_in(Path::new(&home)).with_context(|| {
            format!("ZOOKEEPER_HOME is {home:?}, which has no lib directory; unset or correct it")
        });
    }
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter_map(|directory| directory.join("zkServer.sh").canonicalize().ok())
        .find_map(|script| release_in(script.parent()?.parent()?));
    let debian = || Path::new(DEBIAN_JAR).exists().then(|| format!("{DEBIAN_JAR}:{DEBIAN_LOGGER}"));
    on_path.or_else(|| debian().map(OsString::from)).context(
        "ZooKeeper is not installed; run `apt-get install zookeeper`, or unpack a release from \
         zookeeper.apache.org and set ZOOKEEPER_HOME to its directory",
    )
}

/// The class path of an unpacked release.
fn release_in(home: &Path) -> Option<OsString> {
    let parts = ["conf", "*", "lib/*"].map(|part| home.join(part));
    env::join_paths(parts).ok().filter(|_| home.join("lib").is_dir())
}

fn write_settings(address: SocketAddr, directory: &Path) -> io::Result<PathBuf> {
    let directory = std::path::absolute(directory)?;
    fs::create_dir_all(&directory)?;
    let settings = [
        ("clientPortAddress", address.ip().to_string()),
        ("clientPort", address.port().to_string()),
        ("dataDir", directory.join("data").display().to_string()),
        // Sessions last at least two ticks, and by default at most twenty.
        ("tickTime", "500".into()),
        ("maxSessionTimeout", "60000".into()),
        ("maxClientCnxns", "0".into()),
        ("autopurge.purgeInterval", "1".into()),
        ("admin.enableServer", "false".into()),
    ];
    let path = directory.join("zoo.cfg");
    super::write_properties(&path, &settings)?;
    Ok(path)
}

/// `srvr` is the one question that ZooKeeper answers without a session by default.
fn is_serving(address: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(1)))?;
    stream.write_all(b"srvr")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer.contains("Mode:"))
}
