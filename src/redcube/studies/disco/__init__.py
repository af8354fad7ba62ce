"""The DisCo study: the tables, figures and claims of the paper."""
