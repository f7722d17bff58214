"""The plans of one graph, and the choice among them for a limit on its peak.

``graphs.joint`` defines *plan* and *default plan*, and ``search`` the *frontier*. A
*variant* is a rewritten copy of the graph, such as a sliced one. A *lean* plan has a
low peak, and holds little between its forward and its backward.
"""
