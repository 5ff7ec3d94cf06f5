"""From records to tables, figures and verdicts: what the notebooks call."""
