"""ShapeWorld (Kuhnle and Copestake, 2017): flat shapes, and captions that are true or false."""
