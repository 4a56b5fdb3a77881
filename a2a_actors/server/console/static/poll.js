// The page shows only what it has read from the server, again and again. So it needs no reconnecting.

// Runs `job`, and rests for `pause()` milliseconds. Returns a function that cuts the present or next rest short.
export function poll(job, pause) {
  let wake;
  (async () => {
    while (true) {
      const woken = new Promise((resolve) => (wake = resolve));
      await null; // lets the module that called finish loading
      if (!document.hidden) await job().catch(reportError);
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause()))]);
    }
  })();
  return () => wake();
}
