"""TRL's names. Each only translates to `Trainer` and `TrainingArguments`."""
