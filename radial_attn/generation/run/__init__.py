"""Running a `Job`: its loaded pipeline, one video or a batch, and what is watched and timed on the way."""
