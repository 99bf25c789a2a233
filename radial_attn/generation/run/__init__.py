"""Running a `Job`: loading its pipeline, generating one video or a batch, and timing the stages."""
