// Applies the stored theme. This is not a module, so that it runs before the first paint.
try {
  document.documentElement.dataset.theme = JSON.parse(localStorage.getItem("llmsrv.1.theme")) ?? "";
} catch {
  // With storage blocked, the system's theme stands.
}
