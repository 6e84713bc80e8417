//! Findings, as text and as JSON, and the exit status that follows from them. docs/doctor.md promises the last two.

use std::io::Write;
use std::process::ExitCode;

use serde::Serialize;

use super::attachment::Redactor;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    /// A setting rules the thing out, or the host does not have it.
    Skipped,
    Ok,
    /// Nothing is broken, but some jobs will be slow or cannot run.
    Warning,
    /// Something that the host has, or that a setting asks for, does not work.
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    subject: Option<String>,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

pub struct Report {
    json: bool,
    findings: Vec<Finding>,
}

/// A finding that awaits its verdict. A warning or a failure cannot be given without a remedy.
#[must_use]
pub struct Entry<'a> {
    report: &'a mut Report,
    check: &'static str,
    subject: Option<String>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, findings: Vec::new() }
    }

    pub fn on(&mut self, check: &'static str) -> Entry<'_> {
        Entry { report: self, check, subject: None }
    }

    /// Of the settings it has only the names.
    pub fn attachment(&self, redactor: &Redactor) -> String {
        let redact = |it: &Finding| Finding {
            subject: it.subject.as_deref().map(|it| redactor.redact(it)),
            detail: redactor.redact(&it.detail),
            remedy: None,
            ..*it
        };
        let settings = allfold_settings::SETTINGS
            .iter()
            .map(|it| it.0)
            .filter(|name| allfold_settings::get(name).is_some());
        let document = serde_json::json!({
            "format": 1,
            "version": env!("CARGO_PKG_VERSION"),
            "architectures": allfold_kernels::ARCHITECTURES,
            "settings": Vec::from_iter(settings),
            "findings": Vec::from_iter(self.findings.iter().map(redact)),
        });
        format!("{document:#}\n")
    }

    #[cfg(test)]
    pub fn titles(&self) -> Vec<String> {
        let title =
            |it: &Finding| format!("{:?} {} {}", it.status, it.check, it.subject.as_deref().unwrap_or(""));
        self.findings.iter().map(|it| title(it).trim().into()).collect()
    }

    pub fn finish(self, whole: &str) -> ExitCode {
        let count = |status| self.findings.iter().filter(|finding| finding.status == status).count();
        let (status, code, summary) = match (count(Status::Failed), count(Status::Warning)) {
            (0, 0) => (Status::Ok, 0, format!("{whole} is healthy.")),
            (0, warnings) => (Status::Warning, 3, format!("{whole} works. Warnings: {warnings}.")),
            (failures, warnings) => (
                Status::Failed,
                1,
                format!("{whole} has faults. Failures: {failures}, warnings: {warnings}."),
            ),
        };
        let document = serde_json::json!({"format": 1, "status": status, "findings": self.findings});
        print(if self.json { format!("{document:#}") } else { format!("\n{summary}") });
        code.into()
    }
}

impl Entry<'_> {
    /// Names the one GPU, pair, interface or port that the finding is about.
    pub fn of(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn skip(self, detail: impl ToString) {
        self.add(Status::Skipped, detail.to_string(), None);
    }

    pub fn pass(self, detail: impl ToString) {
        self.add(Status::Ok, detail.to_string(), None);
    }

    pub fn warn(self, detail: impl ToString, remedy: &str) {
        self.add(Status::Warning, detail.to_string(), Some(remedy.into()));
    }

    pub fn fail(self, detail: impl ToString, remedy: &str) {
        self.add(Status::Failed, detail.to_string(), Some(remedy.into()));
    }

    /// Text is printed at once, since a large host takes a while.
    fn add(self, status: Status, detail: String, remedy: Option<String>) {
        let Self { report, check, subject } = self;
        if !report.json {
            let label = ["skipped", "ok", "WARNING", "FAILED"][status as usize];
            let title = format!("{check} {}", subject.as_deref().unwrap_or_default());
            print(format!("{label:8} {title:16} {detail}"));
            remedy.iter().for_each(|remedy| print(format!("{:25} Remedy: {remedy}", "")));
        }
        report.findings.push(Finding { check, subject, status, detail, remedy });
    }
}

/// The exit status is the verdict, whether or not anybody reads this.
fn print(line: String) {
    _ = writeln!(std::io::stdout(), "{line}");
}
