//! A rank's error gives the cause of a failed init, and not what has followed from it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::Signal;
use tempfile::tempdir;

use super::rank::{Rank, start_joining};

/// For ranks to check in. If they take longer, a test shows less, but still passes.
const PAUSE: Duration = Duration::from_millis(500);

/// The root is in the process of rank 0, which exits as soon as it has the error. Rank 2 is stopped, and so stands for a rank
/// that is slow to take the news.
pub fn the_root_answers_before_its_process_can_exit() -> Result<()> {
    let home = tempdir()?;
    let start = || Rank::start(&[], home.path(), &[]);
    let [first, odd, stopped] = [start()?, start()?, start()?];
    let id = first.ask("id")?;
    stopped.ask("listens")?;
    first.tell(&format!("join {id} 0 3"))?;
    stopped.tell(&format!("join {id} 2 3"))?;
    std::thread::sleep(PAUSE);
    stopped.signal(Signal::STOP)?;
    odd.tell(&format!("join {id} 1 4"))?;
    first.fails(&["rank 1 expects 4", " ranks"])?;
    drop(first);
    odd.fails(&["rank 1 expects 4", " ranks"])
}

/// It cannot say who is absent, which does not mean that nobody is.
pub fn a_root_that_is_stopped_is_named_at_the_deadline() -> Result<()> {
    let home = tempdir()?;
    let [maker, rank] =
        [Rank::start(&[], home.path(), &[])?, Rank::start(&[], home.path(), &[("ALLFOLD_TIMEOUT", "1")])?];
    let id = maker.ask("id")?;
    rank.ask("listens")?;
    rank.tell(&format!("join {id} 0 2"))?;
    std::thread::sleep(PAUSE);
    maker.signal(Signal::STOP)?;
    let answer = rank.answer()?;
    // The others are for a rank, or a test, that was held up.
    let truths = ["the bootstrap root does not answer", "nobody answers on port", "rank 1 has not come"];
    ensure!(truths.iter().any(|it| answer.contains(it)), "{answer}");
    Ok(())
}

/// Rank 0's limit falls until init fails, which it first does where most are open: while it passes the ranks' shared memory.
pub fn all_ranks_hear_that_one_has_no_descriptor() -> Result<()> {
    let home = tempdir()?;
    let start = |before: &[String]| Rank::start(before, home.path(), &[]);
    let (maker, others) = (start(&[])?, [start(&[])?, start(&[])?]);
    for limit in (1..28).rev() {
        let short =
            start(&["sh", "-c", &format!("ulimit -n {limit} && exec \"$0\" \"$@\"")].map(String::from))?;
        let ranks = [&short, &others[0], &others[1]];
        start_joining(&ranks, &maker.ask("id")?)?;
        let answers = ranks.iter().map(|rank| rank.answer()).collect::<Result<Vec<_>>>()?;
        if answers != ["sum 7"; 3] {
            let words = format!("has used all its {limit} file descriptors");
            ensure!(answers.iter().all(|answer| answer.contains(&words)), "{answers:#?}");
            return Ok(());
        }
        ranks.iter().try_for_each(|rank| rank.ask("close-oldest").map(drop))?;
    }
    bail!("no limit was too low")
}
