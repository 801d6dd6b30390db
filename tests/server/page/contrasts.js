// Each visible text, with its contrast ratio as WCAG 2 defines it. A canvas blends the translucent backgrounds.
() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (byte) => (byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const behind = (box) => (box ? [...behind(box.parentElement), getComputedStyle(box).backgroundColor] : []);
  const ownText = (box) => [...box.childNodes].find((node) => node instanceof Text && node.data.trim())?.data;
  return [...document.body.querySelectorAll("*")]
    .filter((box) => box.checkVisibility() && (box.placeholder || ownText(box)))
    .map((box) => {
      const { color } = getComputedStyle(box, box.matches(":placeholder-shown") ? "::placeholder" : null);
      const both = [luminance(behind(box)), luminance([...behind(box), color])];
      return [box.placeholder || ownText(box), (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05)];
    });
};
