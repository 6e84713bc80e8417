//! `allfold tune` on CPU ranks.

use std::path::Path;
use std::process::{Command, Output};

fn allfold(arguments: &str, table: &Path, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allfold"));
    command.args(arguments.split(' ').map(|word| if word == "TABLE" { table } else { Path::new(word) }));
    command.env("ALLFOLD_TUNING_FILE", table).envs(variables.iter().copied()).output().unwrap()
}

#[test]
fn the_table_that_it_writes_is_loaded() {
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, "an older table").unwrap();
    let tuned = allfold(
        "tune all_reduce gather --host -n 3 --sizes 64K,4,1K --iters 3 --any-order -o TABLE",
        table.path(),
        &[],
    );
    let said = String::from_utf8(tuned.stdout).unwrap();
    assert!(
        tuned.status.success() && said.matches(" B  ").count() == 6,
        "{said}{}",
        String::from_utf8_lossy(&tuned.stderr)
    );
    let text = std::fs::read_to_string(&table).unwrap();
    assert!(
        text.starts_with("# allfold tuning format 1\n")
            && text.lines().skip(2).all(|row| row.ends_with(",1,3")),
        "{text}"
    );
    assert!(allfold("bench --host -n 3 --sizes 1K,64K --iters 1", table.path(), &[]).status.success());
}

#[test]
fn a_failure_keeps_the_older_table() {
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, "an older table").unwrap();
    for (arguments, variables, words) in [
        ("tune sendrecv --host -o TABLE", &[][..], "no algorithms to choose from"),
        ("tune --host -o /absent/table.csv", &[], "cannot write /absent/table.csv"),
        ("tune --host -o TABLE", &[("NCCL_ALGO", "Rnig")], "Rnig"),
    ] {
        let failed = allfold(arguments, table.path(), variables);
        assert!(
            !failed.status.success() && String::from_utf8_lossy(&failed.stderr).contains(words),
            "{failed:?}"
        );
        assert_eq!(std::fs::read_to_string(&table).unwrap(), "an older table");
    }
}

/// Nothing can beat the default on a size that holds no element.
#[test]
fn where_the_default_wins_it_gives_the_times_and_asks_for_no_table() {
    let table = tempfile::NamedTempFile::new().unwrap();
    let tuned = allfold("tune all_reduce --host --sizes 1,2 --iters 3 -o TABLE", table.path(), &[]);
    let said = String::from_utf8(tuned.stdout).unwrap();
    let times = said.lines().filter_map(|line| line.split_once(" us")?.0.rsplit(' ').next()?.parse().ok());
    assert_eq!(times.filter(|&time: &f64| time > 0.0).count(), 2, "{said}");
    assert!(said.contains("no table is needed") && !said.contains("ALLFOLD_TUNING_FILE"), "{said}");
}

#[test]
fn a_table_with_a_latin_1_comment_is_loaded() {
    let table = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&table, b"# f\xfcr alle\nallreduce,0,-1,ring,simple,-1,-1,-1\n").unwrap();
    let run = allfold("bench --host -n 4 --sizes 1K --iters 1", table.path(), &[]);
    assert!(
        run.status.success() && String::from_utf8_lossy(&run.stderr).contains("has Ring_Simple"),
        "{run:?}"
    );
}
