//! The parser against `grammar/einsum.ebnf`, which this module reads, generates strings from, and recognises with.

use std::collections::{BTreeMap, BTreeSet};

use einfold::{Einsum, Error};
use fastrand::Rng;

enum Rule {
    Token(String),
    Range(char, char),
    Name(String),
    Sequence(Vec<Rule>),
    Choice(Vec<Rule>),
    Optional(Box<Rule>),
    Repeated(Box<Rule>),
}

struct Grammar(BTreeMap<String, Rule>);

type Words<'a> = std::iter::Peekable<std::str::SplitWhitespace<'a>>;

impl Grammar {
    /// The file puts white space between any two of its words.
    fn read() -> Grammar {
        let source = include_str!("../../grammar/einsum.ebnf");
        let text: String =
            source.split("(*").map(|part| part.split_once("*)").map_or(part, |(_, rest)| rest)).collect();
        let (mut words, mut rules) = (text.split_whitespace().peekable(), BTreeMap::new());
        while let Some(name) = words.next() {
            assert_eq!(words.next(), Some("="));
            rules.insert(name.to_owned(), Self::choice(&mut words, ";"));
        }
        Grammar(rules)
    }

    fn choice(words: &mut Words, end: &str) -> Rule {
        let mut options = vec![Vec::new()];
        loop {
            options.last_mut().unwrap().push(Self::item(words));
            match words.next().unwrap() {
                "," => {}
                "|" => options.push(Vec::new()),
                word if word == end => return Rule::Choice(options.into_iter().map(Rule::Sequence).collect()),
                word => panic!("unexpected {word} in the grammar"),
            }
        }
    }

    fn item(words: &mut Words) -> Rule {
        let character = |word: &str| match word.trim_matches('"').strip_prefix("U+") {
            Some(hex) => char::from_u32(u32::from_str_radix(hex, 16).unwrap()).unwrap(),
            None => word.chars().nth(1).unwrap(),
        };
        match words.next().unwrap() {
            "[" => Rule::Optional(Box::new(Self::choice(words, "]"))),
            "{" => Rule::Repeated(Box::new(Self::choice(words, "}"))),
            word if words.next_if_eq(&"..").is_some() => Rule::Range(character(word), character(words.next().unwrap())),
            word if word.starts_with('"') => Rule::Token(word.trim_matches('"').to_owned()),
            word => Rule::Name(word.to_owned()),
        }
    }

    fn generate(&self, rule: &Rule, rng: &mut Rng, text: &mut String) {
        // Past some length every repetition stops, so that the recursion does.
        let more = |rng: &mut Rng, text: &String| text.len() < 40 && rng.bool();
        match rule {
            Rule::Token(token) => text.push_str(token),
            Rule::Range(low, high) => text.push([*low, *high, rng.char(low..=high)][rng.usize(..3)]),
            Rule::Name(name) => self.generate(&self.0[name], rng, text),
            Rule::Sequence(parts) => parts.iter().for_each(|part| self.generate(part, rng, text)),
            Rule::Choice(options) => {
                self.generate(&options[if more(rng, text) { rng.usize(..options.len()) } else { 0 }], rng, text)
            }
            Rule::Optional(inner) if rng.bool() => self.generate(inner, rng, text),
            Rule::Optional(_) => {}
            Rule::Repeated(inner) => {
                while more(rng, text) {
                    self.generate(inner, rng, text);
                }
            }
        }
        if rng.u8(..40) == 0 {
            text.push([' ', '\t', '\n', '\u{a0}', '\u{1680}', '\u{2003}', '\u{3000}'][rng.usize(..7)]);
        }
    }

    /// Every rest of `text` that a match of `rule` can leave.
    fn rests<'a>(&self, rule: &Rule, text: &'a str) -> BTreeSet<&'a str> {
        let text = text.trim_start();
        let then = |rests: BTreeSet<&'a str>, rule| rests.into_iter().flat_map(|rest| self.rests(rule, rest)).collect();
        match rule {
            Rule::Token(token) => text.strip_prefix(token.as_str()).into_iter().collect(),
            Rule::Range(low, high) => text.strip_prefix(|c| (*low..=*high).contains(&c)).into_iter().collect(),
            Rule::Name(name) => self.rests(&self.0[name], text),
            Rule::Sequence(parts) => parts.iter().fold([text].into(), then),
            Rule::Choice(options) => options.iter().flat_map(|option| self.rests(option, text)).collect(),
            Rule::Optional(inner) => self.rests(inner, text).into_iter().chain([text]).collect(),
            Rule::Repeated(inner) => then(self.rests(inner, text), rule).into_iter().chain([text]).collect(),
        }
    }

    /// Whether `text` follows the grammar, and the two rules that its comment adds.
    fn accepts(&self, text: &str) -> bool {
        let (inputs, output) = text.split_once("->").unwrap_or((text, ""));
        let mut labels = output.chars().filter(|&c| c != '.' && !c.is_whitespace());
        self.rests(&self.0["expression"], text).iter().any(|rest| rest.trim().is_empty())
            && labels.all(|label| inputs.contains(label) && output.matches(label).count() == 1)
    }

    /// Checks that the parser agrees on `text`, and says whether it is valid.
    fn compare(&self, text: &str) -> bool {
        let valid = self.accepts(text);
        match Einsum::parse(text) {
            Ok(einsum) => {
                assert!(valid, "the parser accepts {text:?}");
                let printed = einsum.to_string();
                assert_eq!(Einsum::parse(&printed).unwrap().to_string(), printed, "{text:?}");
            }
            Err(error) => {
                assert!(!valid, "the parser refuses {text:?}: {error}");
                assert!(
                    matches!(&error, Error::Expression { span, .. } if span.start < text.chars().count()),
                    "{text:?}"
                );
                assert!(error.to_string().contains('^'), "{error}");
            }
        }
        valid
    }
}

#[test]
fn the_parser_agrees_on_generated_and_mutated_strings() {
    let (grammar, mut rng) = (Grammar::read(), Rng::with_seed(1));
    let (mut valid, mut mutants_refused) = (0, 0);
    let strays: Vec<char> = "ab,()->.. 1*\"→−\u{FEFF}\u{200B}¿À".chars().collect();
    for _ in 0..5000 {
        let mut text = String::new();
        grammar.generate(&grammar.0["expression"], &mut rng, &mut text);
        valid += usize::from(grammar.compare(&text));

        let mut mutant: Vec<char> = text.chars().collect();
        let at = rng.usize(..=mutant.len());
        let removed = at..mutant.len().min(at + rng.usize(..2));
        mutant.splice(removed, (0..rng.usize(..3)).map(|_| strays[rng.usize(..strays.len())]));
        mutants_refused += usize::from(!grammar.compare(&String::from_iter(mutant)));
    }
    assert!(valid > 2000 && mutants_refused > 2000, "{valid} valid, {mutants_refused} refused");
}

#[test]
fn the_parser_agrees_on_every_label() {
    let grammar = Grammar::read();
    for c in ('\0'..='\u{FFFF}').chain(('\u{10000}'..=char::MAX).step_by(997)) {
        let is_label = grammar.rests(&grammar.0["label"], c.encode_utf8(&mut [0; 4])).len() == 1;
        let parsed = Einsum::parse(&format!("{c}->{c}")).map(|einsum| einsum.to_string());
        assert_eq!(parsed.is_ok_and(|printed| printed != "->"), is_label, "{c:?}");
    }
}
