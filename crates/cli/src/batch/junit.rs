//! A batch as JUnit XML: one test case for each job.

use std::io;

use ckptforge_pipeline::{Batch, Error, JobReport, Status};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use crate::escape::harmless;

struct Case {
    name: String,
    seconds: f64,
    /// The element that says why it did not pass, and its lines.
    verdict: Option<(&'static str, Vec<String>)>,
}

impl Case {
    fn of(job: &JobReport) -> Case {
        let skipped = |why: &str| Some(("skipped", vec![why.to_owned()]));
        let verdict = match job.status {
            Status::Done => None,
            Status::Failed => Some(("failure", job.errors.clone())),
            Status::Skipped => skipped("nothing has changed"),
            Status::Planned => skipped("a dry run"),
            Status::NotRun => skipped("the batch stopped before it"),
        };
        Case { name: job.name.clone(), seconds: job.seconds, verdict }
    }

    fn write(&self, suite: &str, xml: &mut Writer<Vec<u8>>) -> io::Result<()> {
        let (name, time) = (harmless(&self.name), format!("{:.3}", self.seconds));
        let case = xml.create_element("testcase").with_attributes([
            ("name", &*name),
            ("classname", suite),
            ("time", &time),
        ]);
        let Some((element, lines)) = &self.verdict else { return case.write_empty().map(drop) };
        let lines: Vec<String> = lines.iter().map(|line| harmless(line)).collect();
        let verdict = |xml: &mut Writer<Vec<u8>>| {
            let message = ("message", lines.first().map_or("", String::as_str));
            xml.create_element(*element)
                .with_attribute(message)
                .write_text_content(BytesText::new(&lines.join("\n")))
                .map(drop)
        };
        case.write_inner_content(verdict).map(drop)
    }
}

pub fn render(title: &str, outcome: Result<&Batch, &Error>) -> io::Result<Vec<u8>> {
    let cases = match outcome {
        Ok(batch) => batch.jobs.iter().map(Case::of).collect(),
        Err(error) => {
            vec![Case { name: title.into(), seconds: 0.0, verdict: Some(("error", error.messages())) }]
        }
    };
    let count = |wanted: &str| {
        cases
            .iter()
            .filter(|case| case.verdict.as_ref().is_some_and(|(element, _)| *element == wanted))
            .count()
            .to_string()
    };
    let title = harmless(title);
    let totals = [
        ("name", title.clone()),
        ("tests", cases.len().to_string()),
        ("failures", count("failure")),
        ("errors", count("error")),
        ("skipped", count("skipped")),
        ("time", format!("{:.3}", cases.iter().map(|case| case.seconds).sum::<f64>())),
    ];
    let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").write_inner_content(|xml| {
        let suite = xml
            .create_element("testsuite")
            .with_attributes(totals.iter().map(|(key, value)| (*key, &**value)));
        suite.write_inner_content(|xml| cases.iter().try_for_each(|case| case.write(&title, xml))).map(drop)
    })?;
    Ok(xml.into_inner())
}
