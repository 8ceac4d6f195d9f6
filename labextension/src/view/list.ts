/** A scrolling list that makes elements only for the rows in sight. */

import { NOTICE } from '../protocol';
import { coloured } from './ansi';
import { element } from './dom';
import type { Fold, Row, Rows } from './rows';
import { inOrder, labelOf } from './selector';

const ROW_PIXELS = 19;
const SPARE_ROWS = 8;
const LONGEST_TEXT = 10_000;
const LONGEST_LABEL = 12;
/** Room for the gaps. A row that is wider still widens the list while it is in sight. */
const MARGIN_CHARACTERS = 6;
const STREAMS = ['notice', 'stdout', 'stderr', 'log only'];
/** Neighbouring ranks are far apart in colour, and none is red. */
const HUES = [255, 150, 310, 70, 200, 340, 120, 285];

interface Listener {
  onFold(fold: Fold): void;
  /** The user has scrolled away from the end, or back to it. */
  onScroll(isAtEnd: boolean): void;
  onStale(): void;
}

export class RowList {
  private readonly window = element('div', 'monarch-window');
  private readonly extent = element('div', 'monarch-extent', {}, this.window);
  readonly node = element('div', 'monarch-lines', { tabIndex: 0, role: 'log', ariaLive: 'off' }, this.extent);
  private readonly resizes: ResizeObserver;
  private shown = new Map<string, HTMLElement>();
  private scrolledTo = 0;

  constructor(private readonly listener: Listener) {
    this.node.ariaLabel = 'Log lines';
    this.node.style.setProperty('--monarch-row', `${ROW_PIXELS}px`);
    this.node.onscroll = () => {
      this.noticeScrolling();
      listener.onStale();
    };
    this.resizes = new ResizeObserver(() => listener.onStale());
    this.resizes.observe(this.node);
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  /** Also called before each drawing, since a flood would scroll back before the browser's event came. */
  noticeScrolling(): void {
    const { scrollTop, scrollHeight, clientHeight } = this.node;
    const isAtEnd = scrollHeight - clientHeight - scrollTop < ROW_PIXELS / 2;
    // A list that is hidden, as when a notebook scrolls past it, is reset to its top.
    if (clientHeight && this.scrolledTo >= 0 && (isAtEnd ? scrollTop > this.scrolledTo : scrollTop < this.scrolledTo)) {
      this.listener.onScroll(isAtEnd);
    }
    this.scrolledTo = clientHeight ? scrollTop : -1;
  }

  draw(rows: Rows, follows: boolean): void {
    const { node } = this;
    if (!node.clientHeight) {
      return;
    }
    const labelWidth = Math.min(rows.widestLabel, LONGEST_LABEL) + 2;
    node.style.setProperty('--monarch-label', `${labelWidth}ch`);
    this.extent.style.height = `${rows.length * ROW_PIXELS}px`;
    this.extent.style.width = `${Math.min(rows.widestText, LONGEST_TEXT) + labelWidth + MARGIN_CHARACTERS}ch`;
    if (follows) {
      node.scrollTop = node.scrollHeight;
    }
    this.scrolledTo = node.scrollTop;
    const first = Math.max(0, Math.floor(node.scrollTop / ROW_PIXELS) - SPARE_ROWS);
    const count = Math.ceil(node.clientHeight / ROW_PIXELS) + 2 * SPARE_ROWS;
    this.window.style.top = `${first * ROW_PIXELS}px`;
    this.show(rows.slice(first, first + count));
  }

  /** Rows that stay keep their elements, and with them the user's selection. */
  private show(rows: Row[]): void {
    const wanted = new Map<string, HTMLElement>();
    for (const row of rows) {
      const { id, source, text } = row.line;
      const key = [row.kind, id, source.label, row.kind === 'fold' && [row.fold.count, row.isUnfolded], text].join();
      wanted.set(key, this.shown.get(key) ?? this.render(row));
    }
    this.shown.forEach((node, key) => wanted.has(key) || node.remove());
    let next = this.window.firstChild;
    for (const node of wanted.values()) {
      if (node === next) {
        next = node.nextSibling;
      } else {
        this.window.insertBefore(node, next);
      }
    }
    this.shown = wanted;
  }

  private render(row: Row): HTMLElement {
    const { source, text } = row.line;
    const ranks = row.kind === 'fold' ? inOrder(row.fold.ranks.keys()) : source.ranks;
    const clock = new Date(source.time * 1000).toTimeString().slice(0, 8);
    const title = [clock, STREAMS[source.stream], ...(source.cell ? [`cell ${source.cell}`] : [])].join(', ');
    const label = element(
      'span',
      'monarch-label',
      { title },
      source.stream === NOTICE ? '' : `[${ranks[0] < 0 ? 'coordinator' : labelOf(ranks)}]`,
    );
    if (ranks.length === 1) {
      label.classList.add('monarch-mod-single');
      label.style.setProperty('--monarch-hue', String(HUES.at(ranks[0] % HUES.length)));
    }
    const cut = text.length > LONGEST_TEXT ? ` … ${text.length - LONGEST_TEXT} more characters` : '';
    const body = element('span', 'monarch-text', {}, ...coloured(text.slice(0, LONGEST_TEXT)), cut);
    const node = element('div', `monarch-row monarch-mod-${row.kind}`, {}, element('span', 'monarch-time', {}, clock));
    node.append(
      label,
      ' ',
      ...(source.origin ? [element('span', 'monarch-origin', {}, source.origin), ' '] : []),
      body,
    );
    node.dataset.stream = STREAMS[source.stream];
    node.dataset.level = source.level >= 40 ? 'error' : source.level >= 30 ? 'warning' : '';
    if (row.kind === 'fold') {
      const properties = { type: 'button', title: 'Similar lines', ariaExpanded: String(row.isUnfolded) } as const;
      label.after(element('button', 'monarch-count', properties, row.fold.count.toLocaleString('en-US')));
      // On the press, since a live fold's element may be replaced before the release.
      node.onpointerdown = event => event.button === 0 && this.listener.onFold(row.fold);
      node.onclick = event => event.detail === 0 && this.listener.onFold(row.fold); // From the keyboard.
    }
    return node;
  }
}
