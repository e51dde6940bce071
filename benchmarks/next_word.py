"""Next-word accuracy on Shakespeare, with each play cut into many clients.

    python benchmarks/next_word.py DATA [--words FILE] [--parts 12] [--epsilon 8]
    python benchmarks/next_word.py DATA --write DIR    # for: cosilo run DIR/study.toml ...

DATA/shakespeare has `<play>.csv`, `<play>.test.csv` and a reference.json. A client gets a stretch
of one play's training speeches, and a stretch of its held-out ones. The public list is the
commonest English words of `wordfreq` (pip install wordfreq), unless --words names a file.
"""

import argparse
import json
import re
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from cosilo.core.arrays import nested
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.rows import Rows
from cosilo.learning.method.study import AnalysisSettings

WORD = r"[a-z]+(?:'[a-z]+)*"
LISTED = 10_000
DELTA = 1e-4


def clients(folder, parts):
    for test_path in sorted(folder.glob("*.test.csv")):
        play = test_path.name.removesuffix(".test.csv")
        frames = pl.read_csv(folder / f"{play}.csv"), pl.read_csv(test_path)
        for part in range(parts):
            cut = (frame[np.array_split(np.arange(len(frame)), parts)[part]] for frame in frames)
            yield Rows(f"{play}_{part:02}", *cut)


def public_words(file):
    if file:
        return file.read_text().split()
    from wordfreq import top_n_list

    return [word for word in top_n_list("en", 2 * LISTED) if re.fullmatch(WORD, word)][:LISTED]


def questions(frame):
    """What has been typed before each word but a row's first, and that word."""
    for text in frame["text"].str.to_lowercase():
        for word in list(re.finditer(WORD, text))[1:]:
            yield text[max(0, word.start() - 100) : word.start()] + " ", word.group()


def bigram_with_punctuation(train, test):
    """The reference's bigram ignores punctuation, which the network sees. This one does not."""
    follows = defaultdict(Counter)
    for text in train["text"].str.to_lowercase():
        for before, word in pairwise(re.findall(f"{WORD}|[,.!?;:]", text)):
            if word[0].isalpha():
                follows[before][word] += 1
    best = {before: counts.most_common(1)[0][0] for before, counts in follows.items()}
    return np.mean(
        [
            best.get(re.findall(f"{WORD}|[,.!?;:]", typed)[-1], "the") == word
            for typed, word in questions(test)
        ]
    )


def report(label, silos, words, privacy=None):
    """Accuracy is counted here, from `predict`, so it is exact even for a private run."""
    model = {"kind": "next_word", "words": words}
    analysis = AnalysisSettings.model_validate({"model": model, "privacy": privacy})
    method = method_for(analysis, Agreement(len(silos), len(silos)))
    result, kept = fit_here(method, silos)
    for name, locals_ in (("shared", [{}] * len(silos)), ("fine-tuned", kept)):
        hits = []
        for rows, local in zip(silos, locals_, strict=True):
            typed, right = map(pl.Series, zip(*questions(rows.test), strict=True))
            found = method.predict(result.model | nested("local", local), typed.to_frame("text"))
            hits.append(np.column_stack([found[f"suggestion_{i}"] == right for i in (1, 2, 3)]))
        shares = np.vstack(hits).mean(axis=0)
        print(f"{f'{label}, {name}':46}top-1 {shares[0]:.4f}  top-3 {shares.sum():.4f}")
    metrics = result.outcome.metrics
    shown = {key: round(value, 4) for key, value in metrics.items() if key.startswith("test")}
    print(f"  the run reports {shown}", flush=True)


def write(out, silos, words, epsilon):
    (out / "silos").mkdir(parents=True, exist_ok=True)
    (out / "words.txt").write_text("\n".join(words) + "\n")
    study = 'table = "messages"\n\n[model]\nkind = "next_word"\nwords_file = "words.txt"\n'
    privacy = f'\n[privacy]\nepsilon = {epsilon}\ndelta = {DELTA}\nprotect = "silo"\n'
    (out / "study.toml").write_text(f'name = "shakespeare"\n{study}')
    (out / "private.toml").write_text(f'name = "shakespeare-private"\n{study}{privacy}')
    for rows in silos:
        rows.train.write_csv(out / "silos" / f"{rows.silo}.csv")
        rows.test.write_csv(out / "silos" / f"{rows.silo}.test.csv")
        (out / "silos" / f"{rows.silo}.toml").write_text(
            f'name = "{rows.silo}"\n\n[tables.messages]\n'
            f'path = "{rows.silo}.csv"\ntest_path = "{rows.silo}.test.csv"\n'
        )
    print(f"cosilo run {out / 'study.toml'} --silos {out / 'silos'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--words", type=Path, help="a public list, the commonest first")
    parser.add_argument("--parts", type=int, default=12, help="clients for each play")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--write", type=Path, help="write studies and silo files here instead")
    given = parser.parse_args()
    folder = given.data / "shakespeare"
    silos, words = list(clients(folder, given.parts)), public_words(given.words)
    if given.write:
        return write(given.write, silos, words, given.epsilon)

    print(f"{len(silos)} clients, {len(words)} words")
    for name, metrics in json.loads((folder / "reference.json").read_text())["metrics"].items():
        print(f"{name:46}top-1 {metrics['accuracy']['pooled_test']:.4f}")
    train, test = pl.concat(rows.train for rows in silos), pl.concat(rows.test for rows in silos)
    print(f"{'pooled bigram with punctuation':46}top-1 {bigram_with_punctuation(train, test):.4f}")
    report("public list", silos, words)
    seen = Counter(re.findall(WORD, " ".join(train["text"]).lower())).most_common(LISTED)
    report("list from the text (not private)", silos, [word for word, _ in seen])
    privacy = {"epsilon": given.epsilon, "delta": DELTA, "protect": "silo"}
    report(f"public list, epsilon {given.epsilon:g}", silos, words, privacy)


if __name__ == "__main__":
    main()
