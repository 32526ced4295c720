"""Made-up text of a known length, for where token ids cannot be given."""

# Each is one token in the vocabularies in common use. Prompts of `prompt_tokens=` are drawn from them, so the list
# must never change.
WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand part
place case week company system program question work government number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city community name president team minute idea body information back parent face
level office door health person art war history party result change morning reason research girl moment air teacher
force education foot boy age policy music market sense nation plan college interest death experience effect class
control care field development role effort rate heart show leader light voice wife police mind price report decision
""".split()  # noqa: SIM905
