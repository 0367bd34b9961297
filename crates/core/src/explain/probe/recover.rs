//! Builds a tree from the top: the siblings along one term's way up are subtrees, and each is built alike.

use super::calls::Failure;
use super::questions::{Questions, Task};
use crate::numbers::random::Key;
use crate::plan::tree::{Additions, Tree};

/// A term, and the subtrees that it meets.
struct Path {
    term: usize,
    siblings: Vec<usize>,
}

/// The first term is usually the deepest, and so tells most. Where it told little, a random one is taken.
fn task(mut terms: Vec<usize>, parent: usize) -> Task {
    terms.sort_unstable();
    let nth = if 4 * terms.len() > 3 * parent { Key::new(0).below(parent as u64, terms.len()) } else { 0 };
    (terms.remove(nth), terms)
}

fn paths(questions: &mut Questions, terms: usize) -> Result<Vec<Path>, Failure> {
    let (mut paths, mut open) = (vec![Path { term: 0, siblings: Vec::new() }], vec![(0, (0, (1..terms).collect()))]);
    while !open.is_empty() {
        let (owners, tasks): (Vec<usize>, Vec<Task>) = std::mem::take(&mut open).into_iter().unzip();
        for ((owner, siblings), parent) in owners.into_iter().zip(questions.ordered(&tasks)?).zip(&tasks) {
            for sibling in siblings {
                let (next, (term, others)) = (paths.len(), task(sibling, parent.1.len() + 1));
                paths[owner].siblings.push(next);
                paths.push(Path { term, siblings: Vec::new() });
                match others[..] {
                    [] => {}
                    [term] => {
                        paths[next].siblings.push(next + 1);
                        paths.push(Path { term, siblings: Vec::new() });
                    }
                    _ => open.push((next, (term, others))),
                }
            }
        }
    }
    Ok(paths)
}

/// For each term, one from the subtree that it is added to.
fn partners(paths: &[Path]) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    for path in paths {
        pairs.extend(path.siblings.first().map(|&first| (path.term, paths[first].term)));
        let alone = path.siblings.iter().map(|&sibling| &paths[sibling]).filter(|sibling| sibling.siblings.is_empty());
        pairs.extend(alone.map(|sibling| (sibling.term, path.term)));
    }
    pairs
}

pub(super) fn tree(questions: &mut Questions, terms: usize, may_fuse: bool) -> Result<Tree, Failure> {
    let (paths, mut additions) = (paths(questions, terms)?, Additions::new(terms));
    if may_fuse {
        let pairs = partners(&paths);
        let rounded = pairs.iter().zip(questions.fused(&pairs)?).filter(|(_, is_fused)| !is_fused);
        rounded.for_each(|(&(term, _), _)| additions.round_first(term));
    }
    // A path's siblings come after it.
    let mut roots = vec![0; paths.len()];
    for (nth, path) in paths.iter().enumerate().rev() {
        roots[nth] = path.siblings.iter().fold(path.term, |total, &sibling| additions.join(total, roots[sibling]));
    }
    Ok(additions.tree(roots[0]))
}
