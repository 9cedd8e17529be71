"""TF-IDF of a few documents: a scrubbing function, a sub-assembly, an assertion and a trap."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

import cascade_dagster as cd

STOP_WORDS = ["a", "an", "and", "at", "from", "is", "of", "that", "the", "to", "with"]


def scrub(text: str) -> Iterator[str]:
    words = re.findall(r"\w+", text.lower())
    cd.counter("words").add(len(words))
    yield from words


class TfIdf(cd.SubAssembly):
    """Takes a row for each word of each document."""

    def assemble(self, words: cd.Pipe) -> cd.Pipe:
        tf = words.group_by("doc_id", "word").aggregate(tf=cd.count())
        df = words.group_by("word").aggregate(df=cd.n_unique("doc_id"))
        documents = words.aggregate(documents=cd.n_unique("doc_id"))
        score = pl.col("tf") * (pl.col("documents") / pl.col("df")).log()
        return tf.join(df, on="word").join(documents, how="cross").select("doc_id", "word", tfidf=score)


words = (
    cd.read_csv(Path(__file__).with_name("documents.tsv"), name="documents")
    .expect(pl.col("doc_id").str.contains(r"^doc\d+$"), trap="not_documents")
    .named("has_a_document_id")
    .each(scrub, args=["text"], declares={"word": pl.String}, output="swap")
    .filter(~pl.col("word").is_in(STOP_WORDS))
)

flow = cd.Flow("tfidf", sinks={"word_scores": words.apply(TfIdf()).sort("doc_id", cd.desc("tfidf"))})
tfidf_assets = cd.flow_assets(flow, group_name="tfidf", thresholds=cd.Thresholds(trap_share=0.2))
