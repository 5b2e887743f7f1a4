"""Running a user's subclass of `moediff.Recipe`: its config, data set, job and snapshots."""
