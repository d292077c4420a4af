// Finds what a reader would see as broken inside `root`, and returns a sentence for each fault.
// With `mayScroll`, a box may hide part of itself if the reader can scroll to that part.
// With `flows`, a run of tokens may go on in the next line.
(root, { mayScroll = false, flows = false }) => {
  const faults = new Set();
  const style = (element) => getComputedStyle(element);
  const box = (element) => element.getBoundingClientRect();
  const excerpt = (element) => String(element.value || element.textContent).trim().slice(0, 50);
  const report = (fault, element) => faults.add(`${fault}: <${element.localName}> ${excerpt(element)}`);
  const shown = [root, ...root.querySelectorAll("*")].filter((element) => box(element).width > 0);
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  // Where a match in an element's text is drawn.
  const rectangles = (element, match) => {
    const point = (offset) => {
      const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
      while (offset > nodes.nextNode().length) offset -= nodes.currentNode.length;
      return [nodes.currentNode, offset];
    };
    const range = new Range();
    range.setStart(...point(match.index));
    range.setEnd(...point(match.index + match[0].length));
    return [...range.getClientRects()].filter((rectangle) => rectangle.width > 0);
  };
  const onSeveralLines = (all) => all.some((rectangle) => rectangle.top >= all[0].bottom - 2);
  const isBoxed = (element) => element.localName === "span" && parseFloat(style(element).borderTopWidth) > 0;
  const isToken = (element) => isBoxed(element) && style(element).fontFamily.includes("monospace");
  const isBar = (element) => isBoxed(element) && !element.textContent;

  function clipping(element) {
    const { overflowX, overflowY } = style(element);
    const canScroll = mayScroll && overflowX === "auto";
    if (overflowX !== "visible" && !canScroll && element.scrollWidth > element.clientWidth + 1) report("cut at the side", element);
    if (element.parentElement?.matches("td, th") && box(element).right > box(element.parentElement).right + 1)
      report("spills into the next column", element);
    if (overflowY !== "visible" && element.scrollHeight > element.clientHeight + 2) report("cut at the bottom", element);
    if (element.matches(".slider-container") && box(element).width < 100) report("no room to slide", element.parentElement);
    if (element.localName === "select") {
      const pen = document.createElement("canvas").getContext("2d");
      pen.font = style(element).font;
      const widest = Math.max(...[...element.options].map((option) => pen.measureText(option.text).width));
      if (widest > element.clientWidth - 20) report("an option is cut", element);
    }
  }

  function wrapping(element) {
    if (isBoxed(element) && onSeveralLines([...element.getClientRects()])) report("a box is split", element);
    if (!flows && onSeveralLines([...element.children].filter(isToken).map(box))) report("a row of tokens wraps", element);
    if (element.localName === "pre")
      for (const line of element.textContent.matchAll(/.*\S/g))
        if (onSeveralLines(rectangles(element, line))) faults.add(`a line wraps: ${line[0]}`);
    if (element.matches("td, th") && !element.children.length)
      for (const word of element.textContent.matchAll(/(?<!\S)\w{2,20}(?!\S)/g))
        if (onSeveralLines(rectangles(element, word))) report("a word is split", element);
  }

  function labels(row) {
    const inside = [...row.querySelectorAll("*")];
    const bars = inside.filter(isBar);
    for (const label of inside.filter((element) => bars.length > 1 && /^\d+%$/.test(element.innerHTML))) {
      const own = bars.findLast((bar) => bar.compareDocumentPosition(label) & Node.DOCUMENT_POSITION_FOLLOWING);
      const [{ left, right }] = rectangles(label, /.+/.exec(label.textContent));
      const distance = (bar) => Math.max(box(bar).left - right, left - box(bar).right);
      if (bars.some((bar) => distance(bar) < distance(own))) report("a number is nearer to another bar", row);
    }
  }

  // A translucent colour, laid over what is behind it.
  function blend(under, colour, opacity = 1) {
    const [red, green, blue, alpha = 1] = colour.match(/[\d.]+/g).map(Number);
    return [red, green, blue].map((value, index) => under[index] + (value - under[index]) * alpha * opacity);
  }

  const grounds = new Map([[null, [255, 255, 255]]]);
  function ground(element) {
    if (!grounds.has(element)) grounds.set(element, blend(ground(element.parentElement), style(element).backgroundColor));
    return grounds.get(element);
  }

  // Close to WCAG's contrast ratio.
  function contrast(element) {
    const luminance = (colour) =>
      colour.reduce((sum, value, index) => sum + [0.2126, 0.7152, 0.0722][index] * (value / 255) ** 2.2, 0.05);
    const { color, opacity } = style(element);
    const pair = [ground(element), blend(ground(element), color, opacity)].map(luminance);
    if (Math.max(...pair) / Math.min(...pair) < 2.5) report("too faint", element);
  }

  for (const element of shown) {
    clipping(element);
    wrapping(element);
    if (element.localName === "tr") labels(element);
    if (hasText(element) && !element.closest(":disabled")) contrast(element);
    if (element.matches("img[src=x], mjx-container")) report("text was read as markup", element.parentElement);
  }
  return [...faults];
}
