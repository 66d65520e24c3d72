import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.engine import Ranking, Tree, shapes
from harness.engine.tree import ancestry
from harness.errors import UserError

VOCABULARY = 7


def scores_after(path):
    """A drafter whose ranking depends on the whole path."""
    generator = torch.Generator().manual_seed(hash(path) % 2**31)
    return (2 * torch.randn(VOCABULARY, generator=generator)).log_softmax(0)


def grow(shape, roots=(1, 4)):
    """Each request's nodes as token paths. The drafter finds a node's path from the layout's mask alone."""
    entries = []

    def rank(frontier):
        entries.append(frontier.tokens)
        seen = torch.cat(entries, 1)
        assert torch.equal(frontier.layout.positions, torch.full_like(frontier.tokens, 9 + frontier.depth))
        rows = zip(seen, frontier.layout.mask, strict=True)
        return Ranking(
            torch.stack([torch.stack([scores_after(tuple(t[m].tolist())) for m in ms]) for t, ms in rows])
        )

    roots = torch.tensor(roots)
    draft = Tree(shape, torch.arange(2), torch.full((2,), 9), roots, roots, 9, VOCABULARY, None).grow(rank)
    mask, _ = ancestry(draft.parents)
    parents = draft.parents[:, 1:]
    assert torch.equal(
        torch.cat(entries, 1).gather(1, draft.entries.gather(1, parents)), draft.tokens.gather(1, parents)
    )
    return [[tuple(t[m].tolist()) for m in masks] for t, masks in zip(draft.tokens, mask, strict=True)]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=4), min_size=1, max_size=6))
def test_a_fixed_tree_takes_the_ranks_of_its_paths(leaves):
    shape = shapes.paths(paths=[leaf[:end] for leaf in leaves for end in range(1, len(leaf) + 1)])

    def follow(tokens, ranks):
        for rank in ranks:
            tokens = (*tokens, int(scores_after(tokens).argsort(descending=True)[rank]))
        return tokens

    assert grow(shape) == [[follow((root,), ranks) for ranks in ((), *shape.paths)] for root in (1, 4)]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 5), st.integers(5, 30), st.integers(1, 4))
def test_a_dynamic_tree_expands_and_reranks(depth, nodes, width):
    def search(root):
        frontier, found = [(0.0, (root,))], []
        for _ in range(depth):
            best = [(score, path, scores_after(path).topk(width)) for score, path in frontier]
            children = [(s + float(v), (*p, int(i))) for s, p, top in best for v, i in zip(*top, strict=True)]
            found += children
            frontier = sorted(children, reverse=True)[:width]
        return {(root,), *(path for _, path in sorted(found, reverse=True)[:nodes])}

    assert [set(paths) for paths in grow(shapes.dynamic(depth, nodes, width))] == [search(1), search(4)]


def test_sizes():
    sizes = [
        (s.nodes, s.depth)
        for s in (shapes.chain(), shapes.kary(3, 2), shapes.sparse(8, 10), shapes.sparse(1, 5))
    ]
    assert sizes == [(4, 4), (14, 3), (10, 8), (5, 1)]
    assert shapes.sparse(3, 6).paths == ((0,), (1,), (0, 0), (0, 1), (1, 0), (0, 0, 0))


def test_draft_length_cuts_given_paths(tmp_path):
    (tmp_path / "tree.json").write_text(
        "\ufeff" + json.dumps({"paths": [[1], [0, 0], [0], [0, 0, 0]]}), "utf-8"
    )
    assert shapes.paths(file=str(tmp_path / "tree.json")).depth == 3
    assert shapes.paths(2, file=str(tmp_path / "tree.json")).paths == ((0,), (1,), (0, 0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shapes.paths(paths=[[0], [1, 0]]), r"Add \[1\]"),
        (lambda: shapes.paths(paths=[0, 1]), "lists of ranks"),
        (lambda: shapes.paths(paths=[[-1]]), "lists of ranks"),
        (lambda: shapes.paths(paths=[]), "lists of ranks"),
        (lambda: shapes.paths(), "exactly one"),
        (lambda: shapes.paths(file="missing.json"), "Can't read"),
        (lambda: shapes.kary(30, 10), "more than 1024 nodes"),
        (lambda: shapes.sparse(4, 10**9), "limit of 1024"),
        (lambda: shapes.chain(10**9), "draft_length=1000000000 .* limit of 1024"),
        (lambda: shapes.kary(1, 10**9), "tree.width=1000000000 .* limit of 1024"),
        (lambda: shapes.dynamic(4, 15, 65), "tree.width=65 .* limit of 64"),
        (lambda: shapes.dynamic(1024, 1024, 64), "expands 65536 nodes, and the limit is 4096"),
        (lambda: shapes.paths(paths=[[a, b] for a in range(40) for b in range(40)]), "has 1600 nodes"),
        (lambda: shapes.paths(paths=[[0] * 10**5]), "^A path has depth 100000, and the limit is 1024"),
        (lambda: shapes.chain(0), "draft_length=0"),
    ],
)
def test_a_bad_tree_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()


@pytest.mark.parametrize(
    ("piece", "count", "message"), [("[", 10**5, "recursion"), (" ", 2**24 + 1, "limit of 16 MiB")]
)
def test_a_huge_or_deeply_nested_tree_file_is_refused(tmp_path, piece, count, message):
    (tmp_path / "tree.json").write_text(piece * count + "[[0]]")
    with pytest.raises(UserError, match=message):
        shapes.paths(file=str(tmp_path / "tree.json"))


def test_the_largest_trees_are_allowed(tmp_path):
    (tmp_path / "tree.json").write_text(json.dumps(shapes.chain(1024).paths, indent=4))
    largest = (
        shapes.paths(file=str(tmp_path / "tree.json")),
        shapes.kary(1, 1024),
        shapes.dynamic(64, 1024, 64),
    )
    assert [shape.nodes for shape in largest] == [1024] * 3
