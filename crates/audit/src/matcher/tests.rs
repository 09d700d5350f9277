use super::*;

fn takes(rule: Rule, name: &str) -> bool {
    let matcher = Matcher::new(vec![(rule, ())]);
    let is_match = !matcher.matches(name).is_empty();
    assert!(!matcher.has_given_up());
    is_match
}

#[test]
fn regexes_match_as_the_regex_engine_matches_them() {
    let regexes = [
        "",
        ".*",
        ".*gate$",
        "^model.layers.1",
        r"model\.layers\.1\..*",
        r".*layers\.\d+\.mlp\.(gate|up)_proj",
        ".*gate.proj",
        "lm_head|.*gate",
        r"(?!.*experts).*proj",
        r"model\.layers\.1.\.mlp.*",
    ];
    let names = [
        "lm_head",
        "model.layers.1",
        "model.layers.1.mlp.gate",
        "model.layers.10.mlp.gate_proj",
        "model.layers.2.mlp.experts.0.up_proj",
    ];
    for regex in regexes {
        let at_start = Regex::new(&format!("^(?:{regex})")).unwrap();
        let whole = Regex::new(&format!("^(?:{regex})$")).unwrap();
        for name in names {
            let found = takes(Rule::regex_at_start(regex).unwrap(), name);
            assert_eq!(found, at_start.is_match(name).unwrap(), "{regex} at the start of {name}");
            let found = takes(Rule::regex_whole(regex).unwrap(), name);
            assert_eq!(found, whole.is_match(name).unwrap(), "{regex} on all of {name}");
        }
    }
}

#[test]
fn a_star_crosses_dots_and_a_wildcard_matches_the_whole_name() {
    assert!(takes(Rule::fnmatch("*.self_attn.*"), "model.layers.0.self_attn.q_proj"));
    assert!(!takes(Rule::fnmatch("*.mlp.gate"), "model.layers.0.mlp.gate_proj"));
    assert!(!takes(Rule::exact("a.b"), "a_b"));
}

#[test]
fn each_name_meets_only_its_own_rules_in_a_long_list() {
    let name = |index: usize| format!("model.layers.{}.mlp.experts.{}.up_proj", index / 200, index % 200);
    let rules = (0..20_000).map(|index| (Rule::regex_at_start(&name(index)).unwrap(), index));
    let matcher = Matcher::new(rules.collect());
    for index in 0..20_000 {
        assert_eq!(matcher.matches(&name(index)), [&index]);
    }
    assert!(!matcher.has_given_up());
}

#[test]
fn a_regex_that_backtracks_without_end_is_given_up() {
    let matcher = Matcher::new(vec![(Rule::regex_whole(r"(a|aa)+\1(?=b)").unwrap(), ())]);
    assert!(matcher.matches(&"a".repeat(200)).is_empty());
    assert!(matcher.has_given_up());
}
