"""What is particular to this paper: presets, experiments, propositions and the rule for verdicts."""
