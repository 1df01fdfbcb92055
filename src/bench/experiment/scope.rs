//! The parameters in force for one arm of one case, and settings read through them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;

use super::file::{Parameters, Setting};
use super::{Mistake, Source, formula, unknown};
use crate::text::printable;

const DEEPEST_NESTING: usize = 64;

#[derive(Clone)]
enum Binding<'a> {
    Written(&'a Setting),
    /// From the command line, or a fact about the host.
    Given(String),
}

#[derive(Clone)]
pub struct Scope<'a> {
    source: &'a Source,
    bindings: BTreeMap<&'a str, Binding<'a>>,
    known: RefCell<BTreeMap<String, String>>,
    underway: RefCell<Vec<String>>,
}

impl<'a> Scope<'a> {
    pub fn new(source: &'a Source, facts: &[(&'a str, String)], own: &'a Parameters) -> Self {
        let facts = facts.iter().map(|(name, value)| (*name, Binding::Given(value.clone())));
        let own = own.iter().map(|(name, setting)| (name.as_str(), Binding::Written(setting)));
        let bindings = facts.chain(own).collect();
        Self { source, bindings, known: RefCell::default(), underway: RefCell::default() }
    }

    fn rebind(&mut self, name: &str, to: Binding<'a>) -> Result<()> {
        let error = unknown("parameter", name, self.bindings.keys().copied());
        *self.bindings.get_mut(name).ok_or(error)? = to;
        self.known.get_mut().clear();
        Ok(())
    }

    /// Changes parameters, as a scale, a case or an arm does. A slip can't add a new one.
    pub fn with(&self, changes: &'a Parameters) -> Result<Self> {
        let mut scope = self.clone();
        for (name, setting) in changes {
            let rebound = scope.rebind(name, Binding::Written(setting));
            rebound.map_err(|error| self.source.mistake(setting.span(), error))?;
        }
        Ok(scope)
    }

    pub fn with_given(mut self, changes: &[(String, String)]) -> Result<Self> {
        for (name, value) in changes {
            self.rebind(&name.replace('-', "_"), Binding::Given(value.clone()))?;
        }
        Ok(self)
    }

    /// Every parameter's value, so that a mistake in an unused one shows too.
    pub fn values(&self) -> Result<BTreeMap<String, String>> {
        self.bindings.keys().map(|name| Ok((name.to_string(), self.lookup(name)?))).collect()
    }

    fn lookup(&self, name: &str) -> Result<String> {
        if let Some(value) = self.known.borrow().get(name) {
            return Ok(value.clone());
        }
        let binding = self.bindings.get(name);
        let binding =
            binding.ok_or_else(|| unknown("parameter", name, self.bindings.keys().copied()))?;
        let circular = self.underway.borrow().iter().any(|outer| outer == name);
        ensure!(!circular, "the parameter {name} depends on itself");
        ensure!(self.underway.borrow().len() < DEEPEST_NESTING, "parameters nest too deeply");
        self.underway.borrow_mut().push(name.into());
        let value = match binding {
            Binding::Written(setting) => self.text(setting),
            Binding::Given(text) => self.expand(text),
        };
        self.underway.borrow_mut().pop();
        value.inspect(|value| drop(self.known.borrow_mut().insert(name.into(), value.clone())))
    }

    pub fn expand(&self, template: &str) -> Result<String> {
        formula::expand(template, &|name| self.lookup(name))
    }

    pub fn text(&self, setting: &Setting) -> Result<String> {
        // Line by line, so that a mistake in a long script is placed on its own line.
        let expand = |line: &str| {
            self.expand(line).map_err(|error| {
                if error.is::<Mistake>() {
                    return error;
                }
                let span = setting.span();
                let within =
                    self.source.text.get(span.clone()).and_then(|raw| raw.find(line.trim()));
                self.source.mistake(span.start + within.unwrap_or(0)..span.end, error)
            })
        };
        let text: String =
            setting.get_ref().0.split_inclusive('\n').map(expand).collect::<Result<_>>()?;
        Ok(text.trim().into())
    }

    /// `None` for a setting that is absent or empty.
    pub fn get<T, E: Display>(
        &self,
        setting: &Option<Setting>,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(setting) = setting else { return Ok(None) };
        let text = Some(self.text(setting)?).filter(|text| !text.is_empty());
        text.map(|text| parse(&text).map_err(|error| self.source.mistake(setting.span(), error)))
            .transpose()
    }

    pub fn string(&self, setting: &Option<Setting>) -> Result<Option<String>> {
        self.get(setting, |text| anyhow::Ok(text.into()))
    }

    /// Off unless it is set.
    pub fn switch(&self, setting: &Option<Setting>) -> Result<bool> {
        Ok(self.get(setting, str::parse)?.unwrap_or(false))
    }

    pub fn choice<T: ValueEnum>(&self, setting: &Option<Setting>) -> Result<Option<T>> {
        self.get(setting, |text| {
            let values: Vec<_> =
                T::value_variants().iter().filter_map(T::to_possible_value).collect();
            T::from_str(text, true)
                .map_err(|_| unknown("choice", text, values.iter().map(|v| v.get_name())))
        })
    }

    pub fn whole(&self, setting: &Option<Setting>, least: u32, most: u32) -> Result<Option<u32>> {
        self.get(setting, |text| {
            let number = text.parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| {
                anyhow!("\"{}\" is not a whole number from {least} to {most}", printable(text))
            })
        })
    }
}
