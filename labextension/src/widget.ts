/** The front end of `%monarch logs`, as an anywidget module. */

import type { Batch, Filter, Rank, Sizes } from './protocol';
import { element, setText } from './view/dom';
import { RankGrid } from './view/grid';
import { LogView } from './view/logview';
import { LogStore } from './view/store';

interface Traits {
  title: string;
  sizes: Sizes;
  filter: Filter;
  ranks: Rank[];
  has_ended: boolean;
}

type Message = { type: 'open'; view: string; filter: Filter } | { type: 'close'; view: string };

interface Model {
  get<Name extends keyof Traits>(name: Name): Traits[Name];
  on(event: 'msg:custom', callback: (batch: Batch) => void): void;
  on(event: `change:${keyof Traits}`, callback: () => void): void;
  off(event: `change:${keyof Traits}`, callback: () => void): void;
  send(message: Message): void;
}

/** The store belongs to the model, so that lines gather while a notebook has yet to draw the output. */
export default function () {
  const store = new LogStore();
  const views = new Map<LogView, () => void>();
  let hasGap = false;

  function initialize({ model }: { model: Model }): void {
    model.on('msg:custom', batch => {
      const isNext = store.add(batch);
      if (!isNext && !hasGap) {
        views.values().next().value?.();
      }
      hasGap = batch.number > 0 && (hasGap || !isNext);
      views.forEach((_, view) => view.update());
    });
  }

  function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    const id = Math.random().toString(36).slice(2);
    const open = (filter: Filter) => model.send({ type: 'open', view: id, filter });
    const close = () => model.send({ type: 'close', view: id });
    const grid = new RankGrid(0, ({ rank }, event) => view.filters.toggleRank(rank, event.shiftKey));
    const view = new LogView(store, model.get('sizes'), model.get('filter'), {
      onFilter: filter => grid.choose(filter.ranks ?? []),
      onSearch: open,
    });
    const ended = element('span', 'monarch-ended');
    const showMesh = () => {
      grid.show(model.get('ranks'));
      setText(ended, model.get('has_ended') ? 'ended or detached' : '');
    };
    model.on('change:ranks', showMesh);
    model.on('change:has_ended', showMesh);
    showMesh();
    grid.choose(view.filters.filter.ranks ?? []);
    const head = element('div', 'monarch-head', {}, element('b', '', {}, model.get('title')), ended, grid.node);
    el.append(element('div', 'monarch-root monarch-widget', {}, head, view.node));

    views.set(view, () => open(view.filters.filter));
    open(view.filters.filter);
    window.addEventListener('pagehide', close);
    return () => {
      window.removeEventListener('pagehide', close);
      model.off('change:ranks', showMesh);
      model.off('change:has_ended', showMesh);
      views.delete(view);
      view.dispose();
      if (!views.size) {
        store.clear();
      }
      close();
    };
  }

  return { initialize, render };
}
