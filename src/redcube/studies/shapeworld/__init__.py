"""The study of FiLM on ShapeWorld (Kuhnle, Xie and Copestake, 2018)."""
