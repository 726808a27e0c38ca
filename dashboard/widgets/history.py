"""Keeps the browser's history to one step for each thing that the visitor does.

A page completes its address with the selections that it has drawn, and Streamlit makes a further
step of that. Back would then lead to the same page. So a change of the address that follows no
click or key takes the place of the present step.
"""

SCRIPT = """
if (!window.pushStep) {
  window.pushStep = history.pushState.bind(history);
  let hasActed = false;
  for (const kind of ["click", "keydown", "input"]) {
    addEventListener(kind, () => { hasActed = true; }, true);
  }
  history.pushState = (...step) => {
    hasActed ? window.pushStep(...step) : history.replaceState(...step);
    hasActed = false;
  };
}
"""
