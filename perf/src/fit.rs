//! Questions about what fits on a PMU. They are all answered by planning, so they disturb nothing.

use alloc::{format, string::String, vec, vec::Vec};

use crate::{
    ErrorKind::Invalid,
    Perf, Placement, Platform, Result,
    abi::{Attr, AttrFlags},
    pmu::{Counter, MAX_COUNTERS, Pmu},
};

/// How many more placements the search for a smaller split may try.
const SEARCH_STEPS: usize = 4000;

type CounterOf<P> = Counter<<<P as Platform>::Pmu as Pmu>::Config>;

/// A group that could be opened.
struct Candidate<P: Platform> {
    /// Its PMU's type, or zero.
    pmu: u32,
    /// For each member, its counter if it needs one.
    members: Vec<Option<CounterOf<P>>>,
    exclusive: bool,
}

impl<P: Platform> Candidate<P> {
    fn counters(&self) -> impl Iterator<Item = &CounterOf<P>> {
        self.members.iter().flatten()
    }
}

fn plan<M: Pmu>(pmu: &M, counters: &[&Counter<M::Config>]) -> Option<M::Plan> {
    let mut plan = M::Plan::default();
    (counters.len() <= MAX_COUNTERS && pmu.plan(&mut plan, counters, 0)).then_some(plan)
}

fn conflict<M: Pmu>(pmu: &M, counters: &[&Counter<M::Config>], placed: usize) -> String {
    if counters.len() > MAX_COUNTERS {
        "there are not enough counters".into()
    } else {
        pmu.conflict(counters, placed)
    }
}

impl<P: Platform> Perf<P> {
    /// Checks that a group could ever run, given each hardware member's PMU and counter. The last is new.
    pub(crate) fn check_group<'a>(
        &self,
        members: impl Iterator<Item = (u32, &'a CounterOf<P>)>,
    ) -> Result<()> {
        let (types, counters): (Vec<_>, Vec<_>) = members.unzip();
        Invalid.when(types.iter().any(|&type_| type_ != types[0]), "a group cannot span two kinds of PMU")?;
        match types.first().and_then(|&type_| self.pmu_with(type_)) {
            Some(pmu) if plan(pmu, &counters).is_none() => {
                let reason = conflict(pmu, &counters, counters.len() - 1);
                Err(Invalid.because(format!("the group can never be counted at once: {reason}")))
            }
            _ => Ok(()),
        }
    }

    fn candidate(&self, attrs: &[Attr]) -> Result<Candidate<P>> {
        let mut members = Vec::new();
        for attr in attrs {
            let (spec, _) = self.validate(attr)?;
            let type_ = spec.source.pmu();
            members.push((type_ != 0).then(|| (type_, Counter::new(spec.config, spec.period))));
            if type_ != 0 {
                self.check_group(members.iter().flatten().map(|(type_, counter)| (*type_, counter)))?;
            }
        }
        Ok(Candidate {
            pmu: members.iter().flatten().next().map_or(0, |&(type_, _)| type_),
            members: members.into_iter().map(|member| member.map(|(_, counter)| counter)).collect(),
            exclusive: attrs.first().is_some_and(|leader| leader.has(AttrFlags::EXCLUSIVE)),
        })
    }

    /// Whether `new` can run beside `others`. If not, `why` is told the reason.
    fn fits<'a>(
        &self,
        others: impl Iterator<Item = &'a Candidate<P>>,
        new: &Candidate<P>,
        why: Option<&mut String>,
    ) -> bool {
        let Some(pmu) = self.pmu_with(new.pmu) else { return true };
        let rivals: Vec<_> = others.filter(|other| other.pmu == new.pmu).collect();
        let counters: Vec<_> =
            rivals.iter().flat_map(|rival| rival.counters()).chain(new.counters()).collect();
        let excluded = rivals.iter().any(|rival| rival.exclusive || new.exclusive);
        let fits = !excluded && plan(pmu, &counters).is_some();
        match why {
            Some(why) if excluded => *why = "an exclusive group must have the PMU to itself".into(),
            Some(why) if !fits => *why = conflict(pmu, &counters, counters.len() - new.counters().count()),
            _ => {}
        }
        fits
    }

    pub(crate) fn place_groups(&self, groups: &[&[Attr]]) -> Vec<Placement> {
        let mut order: Vec<usize> = (0..groups.len()).collect();
        order
            .sort_by_key(|&index| !groups[index].first().is_some_and(|leader| leader.has(AttrFlags::PINNED)));
        let mut placements = vec![Placement::Runs(Vec::new()); groups.len()];
        let mut running: Vec<(usize, Candidate<P>)> = Vec::new();
        for index in order {
            let mut why = String::new();
            match self.candidate(groups[index]) {
                Err(error) => placements[index] = Placement::Refused(error),
                Ok(new) if self.fits(running.iter().map(|(_, other)| other), &new, Some(&mut why)) => {
                    running.push((index, new));
                }
                Ok(_) => placements[index] = Placement::Waits(why),
            }
        }
        // Later groups can move earlier ones, so the counters are named from the whole plan.
        for (position, (index, group)) in running.iter().enumerate() {
            let same_pmu = |upto| running[..upto].iter().filter(|(_, other)| other.pmu == group.pmu);
            let counters: Vec<_> = same_pmu(running.len()).flat_map(|(_, other)| other.counters()).collect();
            let planned = self.pmu_with(group.pmu).and_then(|pmu| Some((pmu, plan(pmu, &counters)?)));
            let mut slots = same_pmu(position).flat_map(|(_, other)| other.counters()).count()..;
            let mut name = |member: &Option<_>| {
                let (pmu, plan) = member.as_ref().and(planned.as_ref())?;
                Some(pmu.counter_name(plan, slots.next()?))
            };
            let names = group.members.iter().map(|member| name(member).unwrap_or_else(|| "software".into()));
            placements[*index] = Placement::Runs(names.collect());
        }
        placements
    }

    pub(crate) fn split_groups(&self, groups: &[&[Attr]]) -> Vec<Vec<usize>> {
        let mut sets = vec![Vec::new()];
        let mut contenders = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            match self.candidate(group) {
                Ok(candidate) if candidate.pmu != 0 => contenders.push((index, candidate)),
                _ => sets[0].push(index),
            }
        }
        contenders.sort_by_key(|(_, candidate)| usize::MAX - candidate.counters().count());
        let (indices, contenders): (Vec<_>, Vec<_>) = contenders.into_iter().unzip();
        for (index, set) in indices.into_iter().zip(self.fewest_sets(&contenders)) {
            sets.resize(sets.len().max(set + 1), Vec::new());
            sets[set].push(index);
        }
        sets.iter_mut().for_each(|set| set.sort_unstable());
        sets
    }

    /// Gives each group a set. This is a depth-first search whose first answer is first-fit's, and which
    /// then looks only for answers with fewer sets.
    fn fewest_sets(&self, groups: &[Candidate<P>]) -> Vec<usize> {
        let (mut best, mut limit, mut steps) = (Vec::new(), usize::MAX, 0);
        // The sets of the groups placed so far, and the next to try for the one after.
        let (mut chosen, mut next): (Vec<usize>, usize) = (Vec::new(), 0);
        while steps < SEARCH_STEPS {
            let used = chosen.iter().max().map_or(0, |last| last + 1);
            match groups.get(chosen.len()) {
                Some(group) if used < limit && next <= used && next + 1 < limit => {
                    steps += usize::from(!best.is_empty());
                    let set =
                        groups.iter().zip(&chosen).filter(|&(_, &set)| set == next).map(|(other, _)| other);
                    if next == used || self.fits(set, group, None) {
                        chosen.push(core::mem::take(&mut next));
                    } else {
                        next += 1;
                    }
                    continue;
                }
                None if used < limit => (best, limit) = (chosen.clone(), used),
                _ => {}
            }
            let Some(last) = chosen.pop() else { break };
            next = last + 1;
        }
        best
    }
}
