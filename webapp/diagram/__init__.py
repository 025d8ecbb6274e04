"""A model's graph as the Model tab draws it: `folding` picks the boxes, `layout` places them, `drawing` fills them."""
