/** Strings among the children become text nodes, so nothing that a rank prints is ever parsed as HTML. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  properties: Partial<HTMLElementTagNameMap[Tag]> = {},
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const node = Object.assign(document.createElement(tag), className ? { className } : {}, properties);
  node.append(...children);
  return node;
}

/** Writing the same text again would cost a layout, and the user's selection. */
export function setText(node: Node, text: string): void {
  if (node.textContent !== text) {
    node.textContent = text;
  }
}

export function isPressed(button: HTMLElement): boolean {
  return button.ariaPressed === 'true';
}

export function toggleButton(label: string, title: string, onToggle: () => void): HTMLButtonElement {
  const button = element('button', 'monarch-toggle', { type: 'button', title, ariaPressed: 'false' }, label);
  button.onclick = () => {
    button.ariaPressed = String(!isPressed(button));
    onToggle();
  };
  return button;
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString('en-US')} ${noun}${count === 1 ? '' : 's'}`;
}
