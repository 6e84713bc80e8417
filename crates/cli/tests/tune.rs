//! `allfold tune` on host ranks.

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
        ("tune sendrecv --host -o TABLE", &[][..], "no ways to choose from"),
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
