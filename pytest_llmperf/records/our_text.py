"""The text on which models are compared. Baselines hold predictions for it, so it must never change."""

SYSTEM = "You help a writer to finish short stories."
PASSAGES = (
    "The ferry to Marrow Island leaves the harbour twice a week, on Tuesday and on Friday, if the wind allows it. "
    "It carries the mail, sacks of flour, and whoever has a reason to go.",
    "Captain Ines Halloran has made the crossing for nineteen years, and she keeps a green notebook in which she "
    "writes down every passenger and every crate.",
    "One morning in October a carpenter named Tobias Wren came down to the pier with two goats and an old piano, "
    "which he had promised to the school on the island.",
    "The piano was too wide for the hold, so the crew tied it to the deck under a yellow sail. "
    "Halfway across, the fog came in and the engine stopped.",
)
OPENING = " ".join(PASSAGES).split()
_ENDING = (
    "Captain Halloran opened her green notebook, wrote down the time, and asked Tobias Wren whether he could play. "
    "He lifted the yellow sail, sat down between the two goats, and played until the people of Marrow Island heard him."
)
SEQUEL = _ENDING.split()
"""It refers back to the opening, so a model must use its whole context to predict it."""
