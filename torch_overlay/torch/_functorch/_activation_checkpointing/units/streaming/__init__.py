"""Hide the pager's copies behind the compute, on an accelerator.

A script mostly uses its tensors in an order that it has used before. ``plan/timeline``
records that order, and says when each page is next due. From that, ``guide`` fetches
pages before their use, and copies to the host those that are due last before their room
is needed. It knows nothing of passes, optimizers or ``generate``: all of them repeat.

A wrong guess costs time only. The pager still makes room for each op, and checks each
copy before it uses it.

label  A name for a page that its successor in the next step will have too.
due    Of a page: the place on the timeline of its next use, or of its death.
"""
