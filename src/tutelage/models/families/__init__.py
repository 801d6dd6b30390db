"""One module for each model family. `family.families()` finds every `Family` that is defined here."""
