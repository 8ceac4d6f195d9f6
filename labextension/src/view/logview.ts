/**
 * The log view of the widget and of the panel.
 *
 * Filtering, folding and scrolling all happen here, on the lines in the store, so none of them waits for the kernel.
 */

import type { Filter, Sizes } from '../protocol';
import { counted, element, isPressed, setText, toggleButton } from './dom';
import { FilterBar } from './filters';
import { RowList } from './list';
import { type Fold, Rows } from './rows';
import type { LogStore } from './store';

const WORK_MS_PER_FRAME = 12;

interface Listener {
  onFilter(filter: Filter): void;
  /** Asks for the store to be filled afresh, with the older lines that pass this filter too. */
  onSearch(filter: Filter): void;
}

export class LogView {
  readonly node: HTMLElement;
  readonly filters: FilterBar;
  private readonly list: RowList;
  private readonly fold = toggleButton('Fold', 'Fold lines that differ only in their numbers', () => this.rebuild());
  private readonly follow = toggleButton('Follow', 'Follow new lines, or pause', () => this.pause(!this.frozen));
  private readonly summary = element('span', 'monarch-summary');
  private readonly search = element('button', 'monarch-link', { type: 'button', hidden: true });
  private readonly empty = element('div', 'monarch-empty');
  private readonly unfolded = new Set<string>();
  private rows: Rows | null = null;
  /** The lines as they were when the view was paused. */
  private frozen: LogStore | null = null;
  private resumesAtEnd = false;
  /** The store's epoch when the whole log was asked for. */
  private searchedIn: number | null = null;
  private frame = 0;

  constructor(
    private readonly store: LogStore,
    sizes: Sizes,
    filter: Filter,
    listener: Listener,
  ) {
    this.filters = new FilterBar(sizes, filter, () => {
      listener.onFilter(this.filters.filter);
      this.rebuild();
    });
    this.list = new RowList({
      onFold: fold => this.toggle(fold),
      onScroll: isAtEnd => this.onScroll(isAtEnd),
      onStale: () => this.update(),
    });
    this.search.onclick = () => {
      this.searchedIn = store.epoch;
      this.pause(false);
      listener.onSearch(this.filters.filter);
    };
    this.follow.ariaPressed = 'true';
    this.filters.node.append(element('div', 'monarch-toggles', {}, this.fold, this.follow));
    const body = element('div', 'monarch-body', {}, this.list.node, this.empty);
    const footer = element('div', 'monarch-footer', {}, this.summary, this.search);
    this.node = element('div', 'monarch-log', {}, this.filters.node, this.filters.problem, body, footer);
    // A notebook would take keys such as `d, d` for its own commands.
    this.node.dataset.lmSuppressShortcuts = 'true';
    this.update();
  }

  /** Call this when the store has changed. */
  update(): void {
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  dispose(): void {
    cancelAnimationFrame(this.frame);
    this.list.dispose();
  }

  private rebuild(): void {
    this.rows = null;
    this.update();
  }

  private pause(pauses: boolean, resumesAtEnd = false): void {
    this.frozen = pauses ? (this.frozen ?? this.store.frozen()) : null;
    this.resumesAtEnd = resumesAtEnd;
    this.follow.ariaPressed = String(!pauses);
    this.update();
  }

  private onScroll(isAtEnd: boolean): void {
    if (isAtEnd ? this.resumesAtEnd : !this.frozen) {
      this.pause(!isAtEnd, !isAtEnd);
    }
  }

  private toggle(fold: Fold): void {
    if (!this.unfolded.delete(fold.key)) {
      this.unfolded.add(fold.key);
      this.pause(true); // Following would scroll past the lines that were asked for.
    }
    this.update();
  }

  private draw(): void {
    this.list.noticeScrolling();
    this.frame = 0;
    const source = this.frozen ?? this.store;
    if (this.rows?.epoch !== source.epoch) {
      this.rows = new Rows(source.epoch, this.filters.passes, isPressed(this.fold) ? this.unfolded : null);
    }
    const isCaughtUp = this.rows.catchUp(source, performance.now() + WORK_MS_PER_FRAME);
    this.list.draw(this.rows, !this.frozen);
    this.describe(source, this.rows.matches.length, isCaughtUp);
    if (!isCaughtUp) {
      this.update();
    }
  }

  private describe(source: LogStore, matches: number, isCaughtUp: boolean): void {
    const held = source.lines.length;
    const isFiltered = matches < held && isCaughtUp;
    const total = `${source.isPartial ? 'the last ' : ''}${counted(held, 'line')}`;
    const words = [isFiltered ? `${matches.toLocaleString('en-US')} of ${total}` : total];
    if (this.frozen) {
      const fresh = this.store.epoch === source.epoch ? this.store.endId - source.endId : 0;
      words.push(fresh > 0 ? `paused, ${counted(fresh, 'new line')}` : 'paused');
    }
    setText(this.summary, words.join(' · '));
    const isSearching = this.searchedIn === this.store.epoch;
    setText(this.search, isSearching ? 'Waiting for the kernel…' : 'Search the whole log');
    this.search.disabled = isSearching;
    this.search.hidden = !(source.isPartial && matches < held);
    setText(this.empty, held ? 'No line matches.' : 'No lines yet.');
    this.empty.hidden = matches > 0 || !isCaughtUp;
  }
}
