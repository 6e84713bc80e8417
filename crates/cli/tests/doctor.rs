//! `allfold doctor` as a user runs it, on hosts with known faults. Trials show as ignored if the machine lacks what
//! they need: root for `namespaces`, and ci/soft-roce for `soft_roce`.

use std::process::{Command, Output};
use std::time::{Duration, Instant};

use emulator::{Link, Machine, Refusal};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;
use tempfile::TempDir;

/// An empty sysfs, and one interface that leads nowhere.
const BARE_HOST: &str = "mount -t tmpfs none /sys; ip link set lo up; unset NCCL_SOCKET_IFNAME
    ip link add eth0 up type veth peer name far; ip link set far up; ip address add 10.77.0.1/24 dev eth0
    until ip -brief link show eth0 | grep -qw UP; do sleep 0.05; done
    put() { mkdir -p $(dirname /sys/$1); echo \"$2\" > /sys/$1; }
    gpu() { put bus/pci/devices/0000:0$1:00.0/vendor 0x10de; put bus/pci/devices/0000:0$1:00.0/class 0x030200; }
    port() { put class/infiniband/$1/ports/1/state \"$2\"; }";

/// Where the doctor runs.
struct Host {
    /// First on the library path, and the working directory.
    folder: TempDir,
    has_namespaces: bool,
    script: String,
    variables: Vec<(&'static str, String)>,
}

impl Host {
    /// This machine, with no GPU, no RDMA and only loopback.
    fn new() -> Self {
        let (folder, script) = (TempDir::new().unwrap(), "export DOCTOR=$0; ulimit -Sn 4096".into());
        let host = Self { folder, has_namespaces: false, script, variables: Vec::new() };
        host.with("CUDA_VISIBLE_DEVICES", "").with("NCCL_IB_DISABLE", "1").with("NCCL_SOCKET_IFNAME", "lo")
    }

    fn bare() -> Self {
        Self { has_namespaces: true, ..Self::new() }.after(BARE_HOST).with("NCCL_IB_DISABLE", "0")
    }

    fn soft_roce() -> Self {
        Self::new().with("NCCL_IB_DISABLE", "0")
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn after(self, script: &str) -> Self {
        Self { script: format!("{}\n{script}", self.script), ..self }
    }

    fn emulating(self, machine: &Machine) -> Self {
        Machine::install(self.folder.path()).unwrap();
        let (name, value) = machine.variable();
        self.with(name, &value).after("unset CUDA_VISIBLE_DEVICES")
    }

    fn run(&self, arguments: &str) -> (i32, String) {
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount"].iter().filter(|_| self.has_namespaces));
        command.args(["bash", "-ec", &format!("{}\nexec $AS \"$DOCTOR\" doctor {arguments}", self.script)]);
        command.arg(env!("CARGO_BIN_EXE_allfold")).current_dir(&self.folder).env_clear();
        command.env("PATH", std::env::var("PATH").unwrap()).env("LD_LIBRARY_PATH", self.folder.path());
        let Output { status, stdout, stderr } = command.envs(self.variables.clone()).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&stderr), "");
        (status.code().unwrap(), String::from_utf8(stdout).unwrap())
    }

    /// Asserts what holds for every report, and that this one ends in `status`.
    #[track_caller]
    fn examine(&self, arguments: &str, status: &str) -> Findings {
        let (code, text) = self.run(&format!("--json {arguments}"));
        let document: Value = serde_json::from_str(&text).unwrap();
        assert!(document["format"] == 1 && document["status"] == status, "expected {status} in {text}");
        assert!([("ok", 0), ("failed", 1), ("warning", 3)].contains(&(status, code)), "{code} for {text}");
        let line = |finding: &Value| {
            let names = ["status", "check", "subject", "detail", "remedy"];
            assert!(
                finding.as_object().unwrap().len() == 5 && names.iter().all(|it| finding.get(it).is_some())
            );
            let [status, check, subject, detail, remedy] = names.map(|it| finding[it].as_str().unwrap_or(""));
            assert_eq!(!remedy.is_empty(), ["warning", "failed"].contains(&status), "{finding}");
            (format!("{status} {check} {subject}").trim().into(), format!("{detail} {remedy}"))
        };
        Findings(document["findings"].as_array().unwrap().iter().map(line).collect())
    }
}

/// Each has a title such as "ok tcp lo", and its detail and remedy.
#[derive(Debug)]
struct Findings(Vec<(String, String)>);

impl Findings {
    #[track_caller]
    fn has(&self, title: &str, words: &[&str]) -> &Self {
        let found = self.0.iter().any(|it| it.0 == title && words.iter().all(|words| it.1.contains(words)));
        assert!(found, "expected {title:?} with {words:?} in {self:#?}");
        self
    }

    /// Asserts all the titles that start so.
    #[track_caller]
    fn only(&self, start: &str, titles: &[&str]) -> &Self {
        let found: Vec<_> = self.0.iter().map(|it| &it.0).filter(|title| title.starts_with(start)).collect();
        assert_eq!(found, titles, "{self:#?}");
        self
    }
}

fn nvswitch(gpus: usize) -> Machine {
    Machine::new(gpus, |_, _| Link::NvLink)
}

fn no_gpu_is_a_warning() {
    let host = Host::new().with("NCCL_TOPO_DUMP_FILE", "dump.xml");
    let titles =
        ["ok descriptors", "warning driver", "ok init", "ok shared-memory", "warning tcp lo", "skipped rdma"];
    host.examine("", "warning").only("", &titles).has("warning driver", &["no GPU", "CUDA_VISIBLE_DEVICES"]);
    assert_eq!(host.folder.path().read_dir().unwrap().count(), 0, "the doctor has left a file");

    let (code, text) = host.run("");
    assert!(code == 3 && text.contains("WARNING  tcp lo") && text.ends_with("Warnings: 2.\n"), "{text}");
    assert_eq!(text.matches("Remedy: ").count(), 2, "{text}");
}

fn bad_settings_are_named() {
    let findings = Host::new().with("NCCL_ALGO", "Rnig").examine("", "failed");
    findings.only("ok", &["ok descriptors"]).has("failed init", &["NCCL_ALGO", "Rnig"]);
    for (name, value, title) in
        [("NCCL_SOCKET_IFNAME", "=absent", "failed tcp"), ("ALLFOLD_PORT_RANGE", "9-1", "failed tcp")]
    {
        Host::new()
            .with(name, value)
            .examine("", "failed")
            .only("failed", &[title])
            .has(title, &[name, value]);
    }
}

fn what_is_switched_off_is_skipped() {
    let host = Host::new().emulating(&nvswitch(2));
    let host = host.with("NCCL_SHM_DISABLE", "1");
    host.examine("", "warning").only("skipped", &["skipped shared-memory", "skipped rdma"]);
    let host = host.with("NCCL_SHM_DISABLE", "0x0").with("NCCL_P2P_DISABLE", " 1");
    host.examine("", "warning").only("skipped", &["skipped p2p", "skipped rdma"]).has("ok all-gpus", &[]);
}

fn limits_are_found() {
    let findings = Host::new().after("ulimit -n 1024").examine("", "warning");
    findings.has("warning descriptors", &["only 1024", "ulimit -n"]);
    Host::new().after("ulimit -n 8").examine("", "failed").has("failed init", &["descriptors", "ulimit -n"]);
    // A memfd counts as a file.
    let findings = Host::new().after("ulimit -c 0; ulimit -f 64").examine("", "failed");
    findings.has("failed shared-memory", &["SIGXFSZ", "ulimit -f"]);
}

fn a_driver_that_hangs_is_a_failure() {
    let start = Instant::now();
    let findings = Host::new().after("mkfifo libcuda.so.1").examine("--timeout 1", "failed");
    findings.has("failed driver", &["no answer within 1 s", "nvidia-smi"]);
    assert!(start.elapsed() < Duration::from_secs(30));
}

fn a_driver_that_crashes_is_a_failure() {
    let host = Host::new().emulating(&nvswitch(1)).after("unset ALLFOLD_EMULATED_MACHINE");
    host.examine("", "failed").has("failed driver", &["exit status: 70", "emulated CUDA"]);
}

fn each_pair_of_gpus_is_judged() {
    let link = |a, b| match (a, b) {
        (2, 1) => Link::Lost,
        (0, 3) | (3, 0) => Link::None,
        _ => Link::Pcie,
    };
    Host::new()
        .emulating(&Machine::new(4, link))
        .with("NCCL_P2P_LEVEL", "SYS")
        .examine("", "failed")
        .only("ok gpu", &["ok gpu 0", "ok gpu 1", "ok gpu 2", "ok gpu 3"])
        .only("failed", &["failed p2p 1-2"])
        .has("failed p2p 1-2", &["a test write did not arrive", "ACS"])
        .has("ok p2p", &["GPUs 0-1, 0-2, 1-3, 2-3 "])
        .has("warning p2p", &["no P2P between GPUs 0-3,"])
        .has("ok all-gpus", &["on 4 GPUs"]);
}

fn gpus_that_are_too_far_apart_are_skipped() {
    let findings = Host::new()
        .emulating(&Machine::new(2, |_, _| Link::Lost))
        .with("NCCL_P2P_LEVEL", "PXB")
        .examine("", "warning");
    findings.only("ok p2p", &[]).has("skipped p2p", &["GPUs 0-1 ", "NCCL_P2P_LEVEL"]);
}

fn lines_that_tear_are_a_failure() {
    let host = Host::new().emulating(&Machine::new(2, |_, _| Link::Torn)).with("NCCL_P2P_LEVEL", "SYS");
    host.examine("", "failed").has("failed p2p 0-1", &["data is corrupted", "NCCL_PROTO=^LL128"]);
    host.with("NCCL_PROTO", "^LL128").examine("", "warning").has("ok p2p", &["0-1"]).only("ok ll128", &[]);
}

fn nvls_is_tried_and_fails_only_a_host_that_asks_for_it() {
    let sound = Machine { multicast: true, ..nvswitch(2) };
    Host::new().emulating(&sound).examine("", "warning").has("ok nvls", &["on a window"]);
    let host = Host::new().emulating(&Machine { refusal: Some((Refusal::MulticastBind, 1)), ..sound });
    host.examine("", "warning").has("warning nvls", &["cuMulticastBindAddr", "nvidia-fabricmanager"]);
    host.with("NCCL_NVLS_ENABLE", "1").examine("", "failed").only("failed", &["failed nvls"]);
}

fn fabric_handles_are_tried_in_a_rack() {
    let rack = Machine::racks(1, 2, 2);
    Host::new().emulating(&rack).examine("", "warning").has("ok fabric", &[]);
    let host = Host::new().emulating(&Machine { imex: false, ..rack });
    host.examine("", "failed")
        .only("failed", &["failed fabric"])
        .has("failed fabric", &["not permitted", "nvidia-imex"]);
}

fn a_report_has_the_speeds_and_nothing_private() {
    let library = std::path::Path::new(env!("CARGO_BIN_EXE_allfold")).with_file_name("deps/libnccl.so");
    let host = Host::new().emulating(&nvswitch(2)).with("ALLFOLD_SECRET", "open sesame");
    let arguments = format!("--sizes 256 --report bug.json --against {}", library.display());
    host.examine(&arguments, "warning").has("ok speed default", &["256 B by OneShot", "ratio"]);
    let report = || std::fs::read_to_string(host.folder.path().join("bug.json")).unwrap();
    assert!(
        report().contains("ratio") && report().contains("ALLFOLD_SECRET") && !report().contains("sesame"),
        "{}",
        report()
    );

    std::fs::remove_file(host.folder.path().join("bug.json")).unwrap();
    host.examine("--report bug.json --against /home/somebody/libnccl.so.2", "failed")
        .has("failed speed default", &["somebody"]);
    assert!(report().contains("<private>") && !report().contains("somebody"), "{}", report());
}

fn forbidden_ipc_is_a_failure() {
    let mut machine = nvswitch(2);
    machine.ipc = false;
    Host::new()
        .emulating(&machine)
        .examine("", "failed")
        .has("failed p2p 0-1", &["not permitted", "CUDA IPC"]);
}

fn a_sound_host_is_healthy_without_root() {
    let host = Host::bare().emulating(&nvswitch(2)).after("gpu 1; gpu 2");
    // The build's folder may be closed to others.
    let host = host.after(
        "cp $DOCTOR libcuda.so.1 /sys; ln -s libcuda.so.1 /sys/libnvidia-ml.so.1; DOCTOR=/sys/allfold
         LD_LIBRARY_PATH=/sys; AS='setpriv --reuid 65534 --regid 65534 --clear-groups'",
    );
    host.examine("", "ok")
        .has("ok tcp eth0", &["10.77.0.1"])
        .has("ok p2p", &["0-1"])
        .has("ok ll128", &["0-1"])
        .has("skipped rdma", &[]);
}

fn missing_gpus_are_found() {
    let host = Host::bare().emulating(&nvswitch(1)).after("gpu 1; gpu 2");
    host.examine("", "warning").has("warning driver", &["visible GPUs: 1", "the PCI bus has 2"]);
    let host = host.after("ln -sf /dev/null libcuda.so.1");
    host.examine("", "failed").has("failed driver", &["sees no GPU", "the PCI bus has 2", "--gpus all"]);
}

/// Three hosts on two switches. The doctor runs on node0, and the script starts it on the others.
const CLUSTER: &str = r#"mount -t tmpfs none /run; unset NCCL_SOCKET_IFNAME
    export WORLD_SIZE=3 NCCL_COMM_ID=10.77.0.1:29600 ALLFOLD_SECRET=test
    for rail in 0 1; do ip link add switch$rail up type bridge; done
    for host in 0 1 2; do
        ip netns add node$host
        for rail in 0 1; do
            ip link add port$host$rail up master switch$rail type veth peer name eth$rail netns node$host
            ip -n node$host address add 10.77.$rail.$((host + 1))/24 dev eth$rail; ip -n node$host link set eth$rail up
        done
        ip -n node$host link set lo up
        while ip -n node$host -brief link | grep -qw DOWN; do sleep 0.05; done
    done
    tc -n node1 qdisc add dev eth1 root tbf rate 100mbit burst 64k latency 20ms
    # The switches must outlast this shell.
    ip netns attach switches $$
    echo 'export RANK=$1; hostname node$1; shift; exec ip netns exec node$RANK "$@"' > on
    for host in 1 2; do unshare --uts sh on $host "$DOCTOR" doctor --cluster & done
    AS="unshare --uts sh on 0""#;

fn a_throttled_interface_is_named() {
    let findings =
        Host { has_namespaces: true, ..Host::new() }.after(CLUSTER).examine("--cluster", "warning");
    findings
        .has("warning nic node1 eth1", &["where the median is", "cable"])
        .has("ok nic", &["correct data"]);
}

fn a_firewall_is_found() {
    let wall = |verdict| {
        Host::bare().after(&format!(
            "nft 'table inet wall {{ chain in {{ type filter hook input priority 0;
             tcp dport 40000-40009 accept; tcp flags == syn {verdict}; }}; }}'"
        ))
    };
    wall("reject").examine("", "failed").has("failed tcp eth0", &["refused", "ALLFOLD_PORT_RANGE"]);
    wall("drop").examine("--timeout 3", "failed").has("failed tcp eth0", &["no answer within 3 s"]);
    wall("drop").with("ALLFOLD_PORT_RANGE", "40000-40009").examine("", "warning").has("ok tcp eth0", &[]);
}

fn unusable_ports_are_found() {
    let host = Host::bare().with("NCCL_NET", "IB");
    host.examine("", "failed").has("failed rdma", &["no RDMA device"]);
    let host = Host::bare().after("port mlx5_0 '1: DOWN'; port mlx5_1 '2: INIT'; ulimit -l 64");
    host.examine("", "warning")
        .has("warning memlock", &["64 KiB", "ulimit -l"])
        .has("warning rdma mlx5_0:1", &["DOWN", "cable"])
        .has("warning rdma mlx5_1:1", &["INIT", "subnet manager"]);
    let host = host.with("NCCL_IB_HCA", "mlx5_1");
    host.examine("", "failed").only("warning rdma", &[]).only("failed", &["failed rdma mlx5_1:1"]);
    let host = host.with("NCCL_IB_HCA", "mlx4");
    host.examine("", "failed").has("failed rdma", &["NCCL_IB_HCA", "mlx5_0:1, mlx5_1:1"]);
    let efa =
        Host::bare().after("port rdmap0 '4: ACTIVE'; put class/infiniband/rdmap0/ports/1/link_layer Unknown");
    efa.examine("", "warning").has("skipped rdma rdmap0:1", &["net plugin"]);
    // As in a container, sysfs shows a port that libibverbs cannot open.
    let host = host.after("port mlx4_0 '4: ACTIVE'");
    host.examine("", "failed").has("failed rdma mlx4_0:1", &["--device /dev/infiniband"]);
}

fn each_port_carries_data() {
    let packets = || {
        let count = |device| {
            std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts"))
        };
        ["rxe0", "rxe1"].map(|device| count(device).unwrap().trim().parse::<u64>().unwrap())
    };
    let before = packets();
    Host::soft_roce()
        .examine("", "warning")
        .has("ok memlock", &[])
        .only("ok rdma", &["ok rdma rxe0:1", "ok rdma rxe1:1"]);
    let after = packets();
    // 1 MiB goes each way, in packets of 4 KiB at most.
    assert!((0..2).all(|port| after[port] - before[port] >= 512), "{before:?}, and then {after:?}");
}

fn faults_of_a_port_are_named() {
    let host = || Host::soft_roce().with("NCCL_IB_HCA", "rxe1");
    let findings = host().with("NCCL_IB_GID_INDEX", "9").examine("", "failed");
    findings
        .only("failed", &["failed rdma rxe1:1"])
        .has("failed rdma rxe1:1", &["no GID at NCCL_IB_GID_INDEX=9"]);
    // Root is beyond the limit.
    let findings = host().after("ulimit -l 64; AS='setpriv --bounding-set -ipc_lock'").examine("", "failed");
    findings.has("failed rdma rxe1:1", &["may lock only 64 KiB", "LimitMEMLOCK"]);
}

/// The soft devices have no place in the machine, so they are not near any GPU.
fn gpudirect_is_tested() {
    let mut machine = nvswitch(1);
    let host = |machine: &Machine| {
        Host::soft_roce().emulating(machine).with("NCCL_IB_HCA", "rxe0").with("NCCL_NET_GDR_LEVEL", "SYS")
    };
    host(&machine).examine("", "warning").has("warning gpu-rdma 0", &["GPUDirect", "nvidia-peermem"]);
    machine.peer_memory = true;
    host(&machine).examine("", "warning").has("ok gpu-rdma 0", &["rxe0:1"]);
}

fn main() {
    let mut trials = Vec::new();
    macro_rules! add {
        ($group:literal, $can_run:expr, [$($test:ident),*]) => {
            let can_run = $can_run;
            $(let trial = Trial::test(concat!($group, "::", stringify!($test)), || Ok($test()));
            trials.push(trial.with_ignored_flag(!can_run));)*
        };
    }
    add!(
        "host",
        true,
        [no_gpu_is_a_warning, bad_settings_are_named, limits_are_found, a_driver_that_hangs_is_a_failure]
    );
    add!(
        "emulated",
        true,
        [
            what_is_switched_off_is_skipped,
            a_driver_that_crashes_is_a_failure,
            each_pair_of_gpus_is_judged,
            gpus_that_are_too_far_apart_are_skipped,
            lines_that_tear_are_a_failure,
            nvls_is_tried_and_fails_only_a_host_that_asks_for_it,
            fabric_handles_are_tried_in_a_rack,
            a_report_has_the_speeds_and_nothing_private,
            forbidden_ipc_is_a_failure
        ]
    );
    let probe = Command::new("unshare").args(["--net", "--mount", "sh", "-ec", "ip -V; nft -v"]).output();
    add!(
        "namespaces",
        probe.is_ok_and(|it| it.status.success()),
        [
            a_sound_host_is_healthy_without_root,
            missing_gpus_are_found,
            a_firewall_is_found,
            a_throttled_interface_is_named,
            unusable_ports_are_found
        ]
    );
    add!(
        "soft_roce",
        std::fs::exists("/sys/class/infiniband/rxe1").unwrap(),
        [each_port_carries_data, faults_of_a_port_are_named, gpudirect_is_tested]
    );
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
