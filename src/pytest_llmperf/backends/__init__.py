"""One file per engine behind one small protocol, and the models that they load."""
